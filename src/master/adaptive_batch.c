/* adaptive_batch.c: --max-batch-size. Only the choice of strides depends on timing. Given those, the noise
 * scale and the gain follow from the gradients, with no libm but sqrt, so a schedule replays to the same
 * bytes. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "job/optimizer.h"
#include "master/state.h"

enum {
    FIRST_SAMPLES = 16, /* updates that are all sampled */
    SAMPLE_STEPS = 4,   /* at least, between later ones: a sample costs a round to the servers */
    FREE_CHANGES = 64,  /* the rest are rationed over the job */
};

#define MEMORY_STEPS 1000.0 /* of the noise's moving sums, as in AdaptDL */
#define LEAST_KEPT 0.9      /* so that they span some samples at any stride */

static double noise_scale(const kl_master *m) {
    return kl_noise_scale(&m->commit.batching.noise, (double)m->spec->job.records);
}

/* In updates. */
static uint32_t sample_gap(const kl_master *m) { return (SAMPLE_STEPS - 1) / m->step.stride + 1; }

/* A longer stride would forget keys that are in every update. */
static uint32_t most_stride(const kl_spec *spec) {
    uint32_t most = kl_sampler_stride(&spec->job, 1, UINT32_MAX);
    for (size_t t = 0; t < spec->tables.count; t++)
        if (spec->tables.at[t].declared.evict_steps)
            most = KL_MIN(most, spec->tables.at[t].declared.evict_steps);
    return most;
}

static void record_plan(kl_master *m) {
    kl_buf text = {0};
    kl_batch_schedule_print(&m->batching.plan, &m->spec->job, &text);
    if (!text.failed)
        snprintf(m->control.record.batch_schedule, sizeof m->control.record.batch_schedule, "%.*s",
                 (int)text.size, (const char *)text.data);
    kl_buf_free(&text);
}

/* What has been committed is certain. The plan's later changes hold if it agrees with that. */
static void reconcile(kl_master *m) {
    const kl_batch_schedule *past = &m->commit.batching.strides;
    kl_batch_schedule *plan = &m->batching.plan;
    if (m->spec->job.batch_schedule) {
        *plan = m->spec->strides;
    } else if (kl_batch_schedule_count_up_to(plan, (uint64_t)m->commit.step) != past->count ||
               memcmp(plan->at, past->at, past->count * sizeof *past->at) != 0) {
        *plan = *past;
        record_plan(m);
    }
}

void kl_master_choose_stride(kl_master *m) {
    m->step.stride = 1;
    m->step.sampled = m->step.cut_short = false;
    if (m->step.work != KL_TRAIN || !m->spec->job.max_batch_size) return;
    reconcile(m);
    uint64_t step = (uint64_t)m->step.number, update = kl_commit_updates(&m->commit);
    m->step.stride = kl_batch_schedule_update(&m->batching.plan, &m->spec->job, step);
    m->step.cut_short =
        m->step.stride < kl_sampler_stride(&m->spec->job, 1, kl_batch_schedule_at(&m->batching.plan, step));
    m->step.sampled = update < FIRST_SAMPLES || update % sample_gap(m) == 0;
    if (m->step.cut_short || m->step.stride == m->batching.stride) return;
    kl_master_restart_measuring(m);
    if (m->batching.stride && m->step.stride > m->batching.stride) /* or its leases would seem late */
        m->step.slot_us = m->step.slot_us * m->step.stride / m->batching.stride;
    m->batching.stride = m->step.stride;
}

void kl_master_sample_noise(kl_master *m, double squares) {
    const kl_job *job = &m->spec->job;
    kl_noise_sample sample = {.squares = squares, .data_records = job->records};
    for (uint32_t s = 0; s < job->slots; s++) {
        kl_place place = kl_sampler_place(job, (uint64_t)m->step.number, m->step.stride, s);
        double weight = (double)place.count / place.step_records;
        sample.slot_squares += m->step.slots[s].squares;
        sample.weight_squares += weight * weight;
        sample.records = place.step_records;
    }
    double keep = fmax(1 - sample_gap(m) * (double)m->step.stride / MEMORY_STEPS, LEAST_KEPT);
    kl_noise_add(&m->commit.batching.noise, sample, keep);
}

void kl_master_apply_gain(kl_master *m) {
    kl_batching *batching = &m->commit.batching;
    kl_goodput *model = &m->goodput.model;
    if (m->step.work != KL_TRAIN || !m->spec->job.max_batch_size) return;
    model->noise = noise_scale(m) / m->spec->job.batch_size;
    model->most_stride = most_stride(m->spec);
    batching->stride = m->step.stride;
    batching->merged_steps += m->step.stride - 1;
    batching->gain = kl_goodput_gain(model, m->step.stride);
    batching->progress += m->step.is_finite ? batching->gain : 0;
    batching->strides = m->batching.plan;
    batching->strides.count = kl_batch_schedule_count_up_to(&m->batching.plan, (uint64_t)m->step.number);
    for (size_t g = 0; g < m->commit.optimizers.count; g++)
        kl_optimizer_apply_gain(&m->commit.optimizers.at[g], batching->gain);
    m->control.record.batches_until = KL_MAX(m->control.record.batches_until, m->commit.step);
}

bool kl_master_may_change_batch(const kl_master *m) {
    const kl_job *job = &m->spec->job;
    const kl_batch_schedule *plan = &m->batching.plan;
    uint64_t step = (uint64_t)m->commit.step, steps = kl_sampler_steps(job);
    return job->max_batch_size && !job->batch_schedule && m->commit.step >= m->control.record.batches_until &&
           step < steps && kl_batch_schedule_count_up_to(plan, step) == plan->count &&
           plan->count < FREE_CHANGES + (KL_MOST_STRIDES - FREE_CHANGES) * step / steps;
}

void kl_master_consider_batch(kl_master *m, uint32_t workers) {
    if (!kl_master_may_change_batch(m)) return;
    kl_batch_schedule *plan = &m->batching.plan;
    uint32_t step = (uint32_t)m->commit.step + 1, size = m->spec->job.batch_size;
    uint32_t current = kl_batch_schedule_at(plan, step),
             wanted = kl_goodput_stride(&m->goodput.model, workers, current);
    if (wanted == current) return;
    plan->at[plan->count].step = step;
    plan->at[plan->count++].stride = wanted;
    record_plan(m);
    kl_master_event(m, "resized", "going from batches of %u to %u at step %u: the noise scale is %.0f",
                    current * size, wanted * size, step, noise_scale(m));
}

static json_t *schedule_text(const kl_batch_schedule *strides, const kl_job *job) {
    kl_buf text = {0};
    kl_batch_schedule_print(strides, job, &text);
    json_t *json = text.failed ? NULL : json_stringn((const char *)text.data, text.size);
    kl_buf_free(&text);
    return json;
}

/* The status shows the plan, which may reach beyond the commit; the result, what was committed. */
void kl_master_describe_batching(const kl_master *m, json_t *json) {
    if (!m->spec || !m->spec->job.max_batch_size) return;
    const kl_job *job = &m->spec->job;
    const kl_batching *batching = &m->commit.batching;
    const kl_batch_schedule *strides = kl_master_is_finished(m) ? &batching->strides : &m->batching.plan;
    json_object_set_new(json, "batch_schedule", schedule_text(strides, job));
    if (m->commit.step <= 0) return;
    uint32_t size = kl_batch_schedule_at(strides, (uint64_t)m->commit.step) * job->batch_size;
    json_object_update_new(json, json_pack("{sI sI so so}", "batch_size", (json_int_t)size, "updates",
                                           (json_int_t)kl_commit_updates(&m->commit), "noise_scale",
                                           kl_json_real(noise_scale(m)), "efficiency",
                                           kl_json_real(batching->progress / (double)m->commit.step)));
}

void kl_master_recall_batching(kl_master *m) {
    kl_control *record = &m->control.record;
    if (m->spec &&
        !kl_batch_schedule_parse(record->batch_schedule, &m->spec->job, &m->batching.plan, &(kl_error){0}))
        return;
    m->batching.plan.count = 0;
    record->batches_until = 0;
}
