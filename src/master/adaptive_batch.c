#include "master/adaptive_batch.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "job/optimizer_settings.h"

enum {
    FIRST_SAMPLES = 16, /* So many updates at the start are all sampled. */
    SAMPLE_STEPS = 4,   /* Later samples are at least so many steps apart, as each costs a round trip. */
    FREE_CHANGES = 64,  /* So many changes may come at once. The rest are rationed over the job. */
};

/* The noise's moving sums forget over MEMORY_STEPS, as in AdaptDL. They keep at least LEAST_KEPT at each
 * sample, so that they span several samples at any stride. */
#define MEMORY_STEPS 1000.0
#define LEAST_KEPT 0.9

static double noise_scale(const kl_context *ctx) {
    return kl_noise_scale(&ctx->commit->batching.noise, (double)ctx->spec->job.records);
}

static uint32_t updates_between_samples(uint32_t stride) { return (SAMPLE_STEPS - 1) / stride + 1; }

/* With a stride above a table's evict_steps, even a key that is in every update would be evicted. */
static uint32_t most_stride(const kl_spec *spec) {
    uint32_t most = kl_sampler_stride(&spec->job, 1, UINT32_MAX);
    for (size_t t = 0; t < spec->tables.count; t++)
        if (spec->tables.at[t].declared.evict_steps)
            most = KL_MIN(most, spec->tables.at[t].declared.evict_steps);
    return most;
}

static json_t *schedule_text(const kl_batch_schedule *strides, const kl_job *job) {
    kl_buf text = {0};
    kl_batch_schedule_print(strides, job, &text);
    json_t *json = text.failed ? NULL : json_stringn((const char *)text.data, text.size);
    kl_buf_free(&text);
    return json;
}

static void record_plan(const kl_adaptive_batch *b) {
    kl_control *record = &b->ctx->control.record;
    json_t *text = schedule_text(&b->plan, &b->ctx->spec->job);
    if (kl_context_need(b->ctx, text))
        snprintf(record->batch_schedule, sizeof record->batch_schedule, "%s", json_string_value(text));
    json_decref(text);
}

/* A record with no schedule belongs to a job that has not changed its batch size yet. */
void kl_adaptive_batch_recall(kl_adaptive_batch *b) {
    kl_control *record = &b->ctx->control.record;
    if (!*record->batch_schedule) return;
    if (b->ctx->spec &&
        !kl_batch_schedule_parse(record->batch_schedule, &b->ctx->spec->job, &b->plan, &(kl_error){0}))
        return;
    b->plan.count = 0;
    record->batches_until = 0;
    *record->batch_schedule = '\0';
}

/* The strides in the last commit are certain. The plan stands only if it agrees with them. */
static void check_plan(kl_adaptive_batch *b) {
    const kl_context *ctx = b->ctx;
    const kl_batch_schedule *past = &ctx->commit->batching.strides;
    if (ctx->spec->job.batch_schedule) {
        b->plan = ctx->spec->strides;
    } else if (kl_batch_schedule_count_up_to(&b->plan, (uint64_t)ctx->commit->step) != past->count ||
               memcmp(b->plan.at, past->at, past->count * sizeof *past->at) != 0) {
        b->plan = *past;
        record_plan(b);
    }
}

void kl_adaptive_batch_plan_step(kl_adaptive_batch *b, kl_step_plan *step) {
    const kl_job *job = &b->ctx->spec->job;
    if (!job->max_batch_size) return;
    check_plan(b);
    uint64_t number = (uint64_t)step->number, update = kl_commit_updates(b->ctx->commit);
    step->stride = kl_batch_schedule_update(&b->plan, job, number);
    step->cut_short = step->stride < kl_sampler_stride(job, 1, kl_batch_schedule_at(&b->plan, number));
    step->sampled = update < FIRST_SAMPLES || update % updates_between_samples(step->stride) == 0;
}

static void sample_noise(const kl_job *job, const kl_step *step, double squares, const kl_slot_totals *totals,
                         kl_noise *noise) {
    uint32_t stride = step->plan.stride;
    kl_noise_sample sample = {.squares = squares, .records = totals->records, .data_records = job->records};
    for (uint32_t s = 0; s < job->slots; s++) {
        const kl_slot_result *slot = &step->slots[s];
        double weight =
            totals->sums ? slot->records / (double)totals->records : slot->weight / totals->weight;
        sample.slot_squares += slot->squares;
        sample.weight_squares += weight * weight;
    }
    kl_noise_add(noise, sample,
                 fmax(1 - updates_between_samples(stride) * (double)stride / MEMORY_STEPS, LEAST_KEPT));
}

void kl_adaptive_batch_fill_commit(kl_adaptive_batch *b, kl_commit *commit, double squares,
                                   const kl_slot_totals *totals) {
    kl_context *ctx = b->ctx;
    const kl_step *step = ctx->step;
    kl_batching *batching = &commit->batching;
    if (step->plan.work != KL_TRAIN || !ctx->spec->job.max_batch_size) return;
    if (step->plan.sampled && kl_slot_totals_have_loss(totals))
        sample_noise(&ctx->spec->job, step, squares, totals, &batching->noise);
    b->model->noise = noise_scale(ctx) / ctx->spec->job.batch_size;
    b->model->most_stride = most_stride(ctx->spec);
    batching->stride = step->plan.stride;
    batching->merged_steps += step->plan.stride - 1;
    batching->gain = kl_goodput_gain(b->model, step->plan.stride);
    batching->progress += step->is_finite ? batching->gain : 0;
    batching->strides = b->plan;
    batching->strides.count = kl_batch_schedule_count_up_to(&b->plan, (uint64_t)step->plan.number);
    for (size_t g = 0; g < commit->optimizers.count; g++)
        kl_optimizer_apply_gain(&commit->optimizers.at[g], batching->gain);
    ctx->control.record.batches_until = KL_MAX(ctx->control.record.batches_until, commit->step);
}

/* A replay makes no change of its own, so that it repeats what the job did the first time. */
bool kl_adaptive_batch_may_change(const kl_adaptive_batch *b) {
    const kl_job *job = &b->ctx->spec->job;
    if (!job->max_batch_size || job->batch_schedule) return false;
    uint64_t step = (uint64_t)b->ctx->commit->step, steps = kl_sampler_steps(job);
    bool replays = b->ctx->commit->step < b->ctx->control.record.batches_until ||
                   kl_batch_schedule_count_up_to(&b->plan, step) < b->plan.count;
    return !replays && step < steps &&
           b->plan.count < FREE_CHANGES + (KL_MOST_STRIDES - FREE_CHANGES) * step / steps;
}

void kl_adaptive_batch_consider_change(kl_adaptive_batch *b, uint32_t workers) {
    kl_context *ctx = b->ctx;
    if (!kl_adaptive_batch_may_change(b)) return;
    uint32_t step = (uint32_t)ctx->commit->step + 1, size = ctx->spec->job.batch_size;
    uint32_t current = kl_batch_schedule_at(&b->plan, step),
             wanted = kl_goodput_stride(b->model, workers, current);
    if (wanted == current) return;
    b->plan.at[b->plan.count].step = step;
    b->plan.at[b->plan.count++].stride = wanted;
    record_plan(b);
    kl_run_log_event(&ctx->log, KL_ALOUD, "resized",
                     "going from batches of %u to %u at step %u: the noise scale is %.0f", current * size,
                     wanted * size, step, noise_scale(ctx));
}

/* While the job trains this shows the plan, and at its end the schedule that was committed. */
void kl_adaptive_batch_describe(const kl_adaptive_batch *b, json_t *json) {
    const kl_context *ctx = b->ctx;
    if (!ctx->spec || !ctx->spec->job.max_batch_size) return;
    const kl_job *job = &ctx->spec->job;
    const kl_commit *commit = ctx->commit;
    const kl_batch_schedule *strides = kl_context_is_trained(ctx) ? &commit->batching.strides : &b->plan;
    json_object_set_new(json, "batch_schedule", schedule_text(strides, job));
    if (commit->step <= 0) return;
    uint32_t size = kl_batch_schedule_at(strides, (uint64_t)commit->step) * job->batch_size;
    json_object_update_new(json, json_pack("{sI sI so so}", "batch_size", (json_int_t)size, "updates",
                                           (json_int_t)kl_commit_updates(commit), "noise_scale",
                                           kl_json_real(noise_scale(ctx)), "efficiency",
                                           kl_json_real(commit->batching.progress / (double)commit->step)));
}
