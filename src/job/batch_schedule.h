/* batch_schedule.h: how a job's batch grows over time. An update with a stride of S trains on the records of
 * S steps at once. */
#ifndef KL_JOB_BATCH_SCHEDULE_H
#define KL_JOB_BATCH_SCHEDULE_H

#include "base/codec.h"
#include "kilter/client.h"

enum { KL_MOST_STRIDES = 256 };

/* Each stride holds from its step on, and before the first the stride is 1. Steps are in rising order. A
 * zeroed schedule is empty. */
typedef struct {
    uint32_t count;
    struct {
        uint32_t step, stride;
    } at[KL_MOST_STRIDES];
} kl_batch_schedule;

/* The stride in force at `step`. */
uint32_t kl_batch_schedule_at(const kl_batch_schedule *strides, uint64_t step);
/* Returns how many steps the update that begins at `step` takes. It is cut short by a change of stride, and
 * by the end of the epoch. */
uint32_t kl_batch_schedule_update(const kl_batch_schedule *strides, const kl_job *job, uint64_t step);
/* How many of the changes are at `step` or before. */
uint32_t kl_batch_schedule_count_up_to(const kl_batch_schedule *strides, uint64_t step);

void kl_batch_schedule_codec(kl_codec *codec, kl_batch_schedule *strides);
/* As text it is "STEP:BATCH_SIZE,...", and is never empty. NULL is read as an empty schedule. */
void kl_batch_schedule_print(const kl_batch_schedule *strides, const kl_job *job, kl_buf *out);
kl_code kl_batch_schedule_parse(const char *text, const kl_job *job, kl_batch_schedule *out, kl_error *err);

#endif
