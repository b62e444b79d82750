#include "master/autoscaler.h"

#include <math.h>

#include "base/json.h"

enum {
    WARM_UP_COMMITS = 3, /* New workers are slow at first, as they have data to read and memory to touch. */
    LEAST_COMMITS = 4,
    WINDOW_US = 250000,
    SHORT_WINDOW_COMMITS = 12,
};

_Static_assert((int)KL_MOST_TIMINGS <= (int)KL_MOST_RECORDED_TIMINGS,
               "the control record holds every timing");

void kl_autoscaler_recall(kl_autoscaler *a, const json_t *status) {
    const kl_recorded_goodput *kept = &a->ctx->control.record.goodput;
    for (const kl_recorded_timing *t = kept->timings; t < kept->timings + kept->count; t++)
        if (t->workers <= KL_MAX_SLOTS)
            kl_throughput_add(&a->model.throughput,
                              (kl_timing){t->workers, t->stride, t->slot_s, t->update_s});
    a->sizer = (kl_sizer){.stayed_s = kept->stayed_s, .returns = kept->returns, .returned = kept->returned};
    a->speedup = json_deep_copy(json_object_get(status, "speedup"));
}

void kl_autoscaler_free(kl_autoscaler *a) { json_decref(a->speedup); }

/* Where nothing is decided by the timings, only one of a new size is worth a write of the record. */
static void record_timings(const kl_autoscaler *a) {
    const kl_throughput *throughput = &a->model.throughput;
    kl_recorded_goodput *kept = &a->ctx->control.record.goodput;
    bool decides = a->ctx->config.policy.max_workers || a->ctx->spec->job.max_batch_size;
    if (!decides && kept->count == throughput->count) return;
    *kept = (kl_recorded_goodput){
        .stayed_s = a->sizer.stayed_s, .returns = a->sizer.returns, .returned = a->sizer.returned};
    for (const kl_timing *t = throughput->timings; t < throughput->timings + throughput->count; t++)
        kept->timings[kept->count++] = (kl_recorded_timing){t->workers, t->stride, t->slot_s, t->update_s};
}

void kl_autoscaler_time_slots(kl_autoscaler *a, uint32_t slots, kl_times times) {
    if (a->ctx->step->plan.cut_short) return;
    a->window.slots += slots;
    a->window.slot_us += times.compute + (a->ctx->spec->job.async ? times.pull + times.push : 0);
}

static void list_speedups(kl_autoscaler *a) {
    json_decref(a->speedup);
    a->speedup = json_array();
    for (uint32_t workers = 1, reach = kl_goodput_reach(&a->model); workers <= reach; workers++)
        json_array_append_new(a->speedup,
                              kl_json_real(round(100 * kl_goodput_speedup(&a->model, workers)) / 100));
}

/* A timing counts only if it was taken with the number of workers that the job should have. */
static void consider_resizing(kl_autoscaler *a, uint32_t timed, double seconds) {
    const kl_policy *policy = &a->ctx->config.policy;
    kl_control *record = &a->ctx->control.record;
    if (!policy->max_workers || record->workers_pinned || timed != record->workers) return;
    a->sizer.least = policy->workers;
    a->sizer.most = policy->max_workers;
    uint32_t wanted = kl_sizer_advise(&a->sizer, &a->model, timed, seconds);
    if (wanted == timed) return;
    kl_run_log_event(&a->ctx->log, KL_ALOUD, "resized",
                     "going from %u to %u workers, which %s %.2f times as fast", timed, wanted,
                     a->sizer.returned ? "were" : "may be",
                     kl_goodput_speedup(&a->model, wanted) / kl_goodput_speedup(&a->model, timed));
    record->workers = wanted;
}

static bool close_window(kl_autoscaler *a) {
    const kl_job *job = &a->ctx->spec->job;
    kl_timing_window window = a->window;
    kl_throughput *throughput = &a->model.throughput;
    if (window.commits < LEAST_COMMITS || !window.slots) return false;
    a->window = (kl_timing_window){.workers = window.workers, .stride = window.stride};
    double seconds = (double)window.us / 1e6,
           updates = (double)window.commits / (job->async ? job->slots : 1);
    double slot_s = (double)(window.slot_us + 1) / 1e6 / (double)window.slots;
    throughput->slots = job->slots;
    throughput->async = job->async;
    kl_throughput_add(throughput, (kl_timing){window.workers, window.stride, slot_s, seconds / updates});
    if (!throughput->count) return false;
    consider_resizing(a, window.workers, seconds);
    list_speedups(a);
    record_timings(a);
    return true;
}

bool kl_autoscaler_time_commit(kl_autoscaler *a, bool is_awaited) {
    const kl_context *ctx = a->ctx;
    kl_timing_window *window = &a->window;
    if (ctx->step->plan.cut_short) return false;
    uint32_t workers = KL_MAX(KL_MIN(kl_members_count_workers(&ctx->members), ctx->spec->job.slots), 1);
    uint32_t stride = ctx->step->plan.stride;
    uint32_t warm_up = workers != window->workers ? WARM_UP_COMMITS
                       : stride != window->stride ? 1
                                                  : window->warm_up;
    if (warm_up) {
        *window = (kl_timing_window){.workers = workers, .stride = stride, .warm_up = warm_up - 1};
        return false;
    }
    window->commits++;
    window->us += ctx->io->now_us - ctx->step->since_us;
    bool is_enough = is_awaited && window->commits >= SHORT_WINDOW_COMMITS &&
                     !kl_throughput_has_timed(&a->model.throughput, workers, stride);
    return (window->us >= WINDOW_US || is_enough) && close_window(a);
}
