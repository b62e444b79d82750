#include "job/sampler.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/util.h"
#include "job/metrics.h"

#define MAX_RECORDS ((uint64_t)1 << 48)
#define MAX_STEPS ((uint64_t)UINT32_MAX - 1) /* A step's number must fit in 32 bits. */

enum { ORDER_STREAM = 1, SLOT_STREAM = 2 };

/* A batch that grows keeps its number of slots, so that is chosen for a size between its first and its
 * largest. Measuring the gradient's noise needs at least two. */
static uint32_t usual_slots(const kl_job *job) {
    uint32_t slots = job->max_batch_size ? 2 : 1, size = job->batch_size;
    if (job->max_batch_size) size = (uint32_t)sqrt((double)size * job->max_batch_size);
    while (slots < 16 && slots * 2 <= KL_MIN(size / 64, job->batch_size)) slots *= 2;
    return slots;
}

static kl_code check_growth(const kl_job *job, kl_error *err) {
    if (!job->max_batch_size)
        return job->batch_schedule
                   ? kl_fail(err, KL_EINVAL, 0,
                             "a batch schedule needs the maximum batch size of the job that chose it")
                   : KL_OK;
    if (job->max_batch_size / 2 < job->batch_size)
        return kl_fail(err, KL_EINVAL, 0,
                       "the maximum batch size (%u) must be at least twice the batch size (%u), which grows "
                       "by multiples",
                       job->max_batch_size, job->batch_size);
    if (job->async) return kl_fail(err, KL_EINVAL, 0, "a maximum batch size needs exact mode");
    if (job->slots == 1 || job->batch_size == 1)
        return kl_fail(err, KL_EINVAL, 0,
                       "a maximum batch size needs 2 slots or more, and as many records in a batch: the "
                       "gradient's noise is measured between slots");
    return KL_OK;
}

static kl_code settle_length(kl_job *job, kl_error *err) {
    if (!job->epochs && !job->max_steps)
        return kl_fail(err, KL_EINVAL, 0, "the number of epochs, or of steps, must be at least 1");
    uint64_t epochs = job->epochs ? job->epochs : UINT64_MAX, epoch_steps = kl_sampler_epoch_steps(job);
    if (job->max_steps) epochs = KL_MIN(epochs, (job->max_steps - 1) / epoch_steps + 1);
    if (job->max_steps / epoch_steps >= epochs) job->max_steps = 0; /* The job ends with an epoch. */
    uint64_t most = MAX_STEPS / kl_sampler_step_commits(job);
    if (job->max_steps ? job->max_steps > most : epoch_steps > most / epochs)
        return kl_fail(err, KL_EINVAL, 0,
                       "the job has over 2^32 - 2 steps: make it shorter, or use a larger batch");
    job->epochs = (uint32_t)epochs;
    return KL_OK;
}

static kl_code settle_evaluation(kl_job *job, kl_error *err) {
    job->evaluate |= job->evaluate_every || job->evaluation_slots > 1 || job->monitor;
    job->evaluate_every = KL_MIN(job->evaluate_every, kl_sampler_steps(job));
    job->evaluation_slots = KL_MAX(job->evaluation_slots, 1);
    if (job->evaluation_slots > KL_MAX_SLOTS)
        return kl_fail(err, KL_EINVAL, 0, "an evaluation has at most %d slots", KL_MAX_SLOTS);
    if (!job->monitor)
        return job->patience || job->monitor_max
                   ? kl_fail(err, KL_EINVAL, 0, "%s needs a monitor: the name of the figure to judge by",
                             job->patience ? "a patience" : "a monitor's mode")
                   : KL_OK;
    json_t *utf8 = json_string(job->monitor);
    bool valid = utf8 && *job->monitor && strlen(job->monitor) < KL_METRIC_NAME_BYTES;
    json_decref(utf8);
    return valid ? KL_OK
                 : kl_fail(err, KL_EINVAL, 0, "a monitor must be 1 to %d bytes of UTF-8",
                           KL_METRIC_NAME_BYTES - 1);
}

kl_code kl_sampler_settle(kl_job *job, kl_error *err) {
    if (!job->records || job->records > MAX_RECORDS)
        return kl_fail(err, KL_EINVAL, 0, "the data set must have between 1 and 2^48 records");
    if (!job->batch_size) return kl_fail(err, KL_EINVAL, 0, "the batch size must be at least 1");
    if (check_growth(job, err)) return err->code;
    if (job->worker_updates && (job->async || job->max_batch_size))
        return kl_fail(err, KL_EINVAL, 0, "%s needs the servers to run the optimizer, as in job.batches()",
                       job->async ? "async mode" : "a maximum batch size");
    if (!job->slots) job->slots = usual_slots(job);
    if (job->slots > KL_MAX_SLOTS || job->slots > job->batch_size)
        return kl_fail(err, KL_EINVAL, 0,
                       "%u slots are too many: at most %d, and no more than the batch size (%u)", job->slots,
                       KL_MAX_SLOTS, job->batch_size);
    if (job->staleness && !job->async)
        return kl_fail(err, KL_EINVAL, 0, "a staleness bound needs async mode");
    if (job->staleness < 0) job->staleness = 2 * (int32_t)job->slots;
    if (job->staleness > KL_MAX_STALENESS)
        return kl_fail(err, KL_EINVAL, 0, "the staleness bound must be at most %d", KL_MAX_STALENESS);
    if (settle_length(job, err) || settle_evaluation(job, err)) return err->code;
    if ((unsigned)job->compression > KL_BFLOAT16_FEEDBACK)
        return kl_fail(err, KL_EINVAL, 0, "%d is no kind of compression", (int)job->compression);
    if (!isfinite(job->clip_norm) || job->clip_norm < 0)
        return kl_fail(err, KL_EINVAL, 0, "the clipping norm must be a finite number, 0 or more");
    return KL_OK;
}

uint64_t kl_sampler_epoch_steps(const kl_job *job) {
    return (job->records + job->batch_size - 1) / job->batch_size;
}

uint64_t kl_sampler_steps(const kl_job *job) {
    return job->max_steps ? job->max_steps : kl_sampler_epoch_steps(job) * job->epochs;
}

uint64_t kl_sampler_period_steps(const kl_job *job) {
    return job->evaluate_every ? job->evaluate_every : kl_sampler_epoch_steps(job);
}

uint64_t kl_sampler_next_barrier(const kl_job *job, uint64_t step) {
    uint64_t epoch = kl_sampler_epoch_steps(job), period = kl_sampler_period_steps(job);
    uint64_t next = KL_MIN((step / epoch + 1) * epoch, (step / period + 1) * period);
    return step < job->max_steps ? KL_MIN(next, job->max_steps) : next;
}

uint64_t kl_sampler_step_commits(const kl_job *job) { return job->async ? job->slots : 1; }

uint64_t kl_sampler_commits(const kl_job *job) {
    return kl_sampler_steps(job) * kl_sampler_step_commits(job);
}

static uint32_t span_of(const kl_job *job, int64_t commit, uint64_t span_steps) {
    return commit > 0 ? (uint32_t)((uint64_t)(commit - 1) / kl_sampler_step_commits(job) / span_steps + 1)
                      : 0;
}

uint32_t kl_sampler_epoch_of(const kl_job *job, int64_t commit) {
    return span_of(job, commit, kl_sampler_epoch_steps(job));
}

uint32_t kl_sampler_period_of(const kl_job *job, int64_t commit) {
    return span_of(job, commit, kl_sampler_period_steps(job));
}

/* Returns how many records the slots below `slot` get from a step of `records`. */
static uint64_t before(const kl_job *job, uint64_t records, uint32_t slot) {
    uint64_t extra = records % job->slots;
    return records / job->slots * slot + (slot < extra ? slot : extra);
}

static uint64_t share(const kl_job *job, uint64_t records, uint32_t slot) {
    return before(job, records, slot + 1) - before(job, records, slot);
}

uint32_t kl_sampler_stride(const kl_job *job, uint64_t step, uint32_t stride) {
    if (stride <= 1 || !job->max_batch_size) return 1;
    uint64_t left = kl_sampler_next_barrier(job, step - 1) - (step - 1);
    return (uint32_t)KL_MIN(KL_MIN(stride, job->max_batch_size / job->batch_size), left);
}

kl_place kl_sampler_place(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot) {
    assert(step >= 1 && slot < job->slots);
    uint64_t steps = kl_sampler_epoch_steps(job), first = (step - 1) % steps,
             end = first + kl_sampler_stride(job, step, stride);
    /* An epoch is `full` whole batches, then the one or two steps of its tail. */
    uint64_t full = steps - 1, tail[2] = {job->records - full * job->batch_size, 0};
    if (full && tail[0] * 2 < job->batch_size) {
        uint64_t both = tail[0] + job->batch_size;
        full--;
        tail[0] = both - both / 2;
        tail[1] = both / 2;
    }
    uint64_t usual = share(job, job->batch_size, slot), whole = KL_MIN(end, full) - KL_MIN(first, full);
    kl_place place = {
        .lane_start = full * before(job, job->batch_size, slot) + before(job, tail[0], slot) +
                      before(job, tail[1], slot),
        .lane_records = full * usual + share(job, tail[0], slot) + share(job, tail[1], slot),
        .offset = first <= full ? first * usual : full * usual + share(job, tail[0], slot),
        .count = (uint32_t)(whole * usual),
        .step_records = (uint32_t)(whole * job->batch_size),
        .epoch = (uint32_t)((step - 1) / steps),
    };
    for (uint64_t index = KL_MAX(first, full); index < end; index++) {
        place.count += (uint32_t)share(job, tail[index > full], slot);
        place.step_records += (uint32_t)tail[index > full];
    }
    return place;
}

kl_task kl_sampler_task(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot) {
    kl_place place = kl_sampler_place(job, step, stride, slot);
    uint64_t seed = kl_derive(kl_derive(kl_derive(job->seed, SLOT_STREAM), job->earlier_steps + step), slot);
    return (kl_task){
        KL_TASK_TRAIN, step, place.epoch, slot, place.count, seed, kl_sampler_stride(job, step, stride)};
}

void kl_sampler_records(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot, uint64_t *indices) {
    kl_place place = kl_sampler_place(job, step, stride, slot);
    uint64_t seed = kl_derive(kl_derive(job->seed, ORDER_STREAM), job->earlier_epochs + place.epoch);
    for (uint32_t i = 0; i < place.count; i++)
        indices[i] = kl_permute(place.lane_start + place.offset + i, job->records, seed);
}
