/* goodput.c: timing the job's updates, telling what more workers would bring, and --workers MIN:MAX. */
#include <math.h>

#include "base/json.h"
#include "master/state.h"

enum {
    COLD_UPDATES = 3, /* with new workers, which have data to read and memory to touch */
    LEAST_UPDATES = 4,
    WINDOW_US = 250000,
    FIRST_UPDATES = 12, /* are enough for a first timing, if the batch waits for one */
};

void kl_master_time_slots(kl_master *m, uint32_t slots, kl_times times) {
    if (m->step.cut_short) return;
    m->goodput.window.slots += slots;
    m->goodput.window.slot_us += times.compute + (m->spec->job.async ? times.pull + times.push : 0);
}

static uint32_t useful_workers(const kl_master *m) {
    return KL_MAX(KL_MIN(kl_master_count_workers(m), m->spec->job.slots), 1);
}

static void draw_curve(kl_master *m) {
    json_decref(m->goodput.speedup);
    m->goodput.speedup = json_array();
    for (uint32_t workers = 1, reach = kl_goodput_reach(&m->goodput.model); workers <= reach; workers++)
        json_array_append_new(
            m->goodput.speedup,
            kl_json_real(round(100 * kl_goodput_speedup(&m->goodput.model, workers)) / 100));
}

static void consider_resizing(kl_master *m, uint32_t timed, double seconds) {
    kl_sizer *sizer = &m->goodput.sizer;
    kl_goodput *model = &m->goodput.model;
    if (!m->config.policy.max_workers || m->control.record.workers_pinned ||
        timed != m->control.record.workers)
        return;
    sizer->least = m->config.policy.workers;
    sizer->most = m->config.policy.max_workers;
    uint32_t wanted = kl_sizer_advise(sizer, model, timed, seconds);
    if (wanted == timed) return;
    kl_master_event(m, "resized", "going from %u to %u workers, which %s %.2f times as fast", timed, wanted,
                    sizer->returned ? "were" : "may be",
                    kl_goodput_speedup(model, wanted) / kl_goodput_speedup(model, timed));
    m->control.record.workers = wanted;
}

static void record_timings(kl_master *m) {
    const kl_throughput *throughput = &m->goodput.model.throughput;
    kl_control *r = &m->control.record;
    if (!m->config.policy.max_workers && !m->spec->job.max_batch_size &&
        r->goodput.count == throughput->count)
        return;
    r->goodput.count = (uint32_t)throughput->count;
    for (size_t i = 0; i < throughput->count; i++) {
        r->goodput.timings[i].workers = throughput->timings[i].workers;
        r->goodput.timings[i].stride = throughput->timings[i].stride;
        r->goodput.timings[i].slot_s = throughput->timings[i].slot_s;
        r->goodput.timings[i].update_s = throughput->timings[i].update_s;
    }
    r->goodput.stayed_s = m->goodput.sizer.stayed_s;
    r->goodput.returns = m->goodput.sizer.returns;
    r->goodput.returned = m->goodput.sizer.returned;
}

static void close_window(kl_master *m) {
    const kl_job *job = &m->spec->job;
    kl_window window = m->goodput.window;
    kl_throughput *throughput = &m->goodput.model.throughput;
    if (window.commits < LEAST_UPDATES || !window.slots) return;
    m->goodput.window = (kl_window){.workers = window.workers, .stride = window.stride};
    double seconds = (double)window.us / 1e6,
           updates = (double)window.commits / (job->async ? job->slots : 1);
    throughput->slots = job->slots;
    throughput->async = job->async;
    kl_throughput_add(throughput, (kl_timing){window.workers, window.stride,
                                              (double)(window.slot_us + 1) / 1e6 / (double)window.slots,
                                              seconds / updates});
    if (!throughput->count) return;
    consider_resizing(m, window.workers, seconds);
    kl_master_consider_batch(m, window.workers);
    draw_curve(m);
    record_timings(m);
}

void kl_master_time_commit(kl_master *m) {
    if (m->step.cut_short) return;
    kl_window *window = &m->goodput.window;
    uint32_t workers = useful_workers(m), stride = m->step.stride;
    if (workers != window->workers || stride != window->stride) {
        uint32_t cold = workers != window->workers ? COLD_UPDATES : 1;
        *window = (kl_window){.workers = workers, .stride = stride, .cold = cold};
    }
    if (window->cold) {
        *window = (kl_window){.workers = workers, .stride = stride, .cold = window->cold - 1};
        return;
    }
    window->commits++;
    window->us += m->io->now_us - m->step.since_us;
    bool awaited = window->commits >= FIRST_UPDATES && kl_master_may_change_batch(m) &&
                   !kl_throughput_has_timed(&m->goodput.model.throughput, workers, stride);
    if (window->us >= WINDOW_US || awaited) close_window(m);
}

void kl_master_describe_goodput(const kl_master *m, json_t *status) {
    if (m->goodput.speedup) json_object_set_new(status, "speedup", json_deep_copy(m->goodput.speedup));
}

void kl_master_recall_goodput(kl_master *m, const json_t *status) {
    const kl_control *r = &m->control.record;
    for (uint32_t i = 0; i < r->goodput.count; i++)
        if (r->goodput.timings[i].workers <= KL_MAX_SLOTS)
            kl_throughput_add(&m->goodput.model.throughput,
                              (kl_timing){r->goodput.timings[i].workers, r->goodput.timings[i].stride,
                                          r->goodput.timings[i].slot_s, r->goodput.timings[i].update_s});
    m->goodput.sizer = (kl_sizer){
        .stayed_s = r->goodput.stayed_s, .returns = r->goodput.returns, .returned = r->goodput.returned};
    m->goodput.speedup = json_deep_copy(json_object_get(status, "speedup"));
}
