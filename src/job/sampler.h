/* sampler.h: pure functions that assign an epoch's records to steps and slots. Steps count from 1.
 *
 * Every step has `batch_size` records except the last of an epoch, which has the rest. If that would be under
 * half a batch, the last two steps share their records evenly, so that no slot is tiny. A step's records are
 * spread evenly over its slots.
 *
 * Lane s is all the records that slot s gets in one epoch, step after step. The lanes, laid end to end, cover
 * the epoch's sequence of records once. */
#ifndef KL_JOB_SAMPLER_H
#define KL_JOB_SAMPLER_H

#include <stdint.h>

#include "kilter/client.h"

enum { KL_MAX_SLOTS = 1024, KL_MAX_STALENESS = 4096 };

typedef struct {
    uint64_t lane_start, lane_records; /* Where the slot's lane lies in the epoch's sequence. */
    uint64_t offset;                   /* Where the slot's first record lies in its lane. */
    uint32_t count;                    /* This is 0 only if a step has fewer records than slots. */
    uint32_t step_records;             /* The number of records in all the slots of the step. */
    uint32_t epoch;
} kl_place;

/* Checks the job's numbers and fills in its defaults. The other functions need a job that has passed. */
kl_code kl_sampler_settle(kl_job *job, kl_error *err);
uint64_t kl_sampler_epoch_steps(const kl_job *job);
uint64_t kl_sampler_steps(const kl_job *job);
/* A period is the steps from one evaluation to the next: an epoch, unless the job has `evaluate_every`. */
uint64_t kl_sampler_period_steps(const kl_job *job);
/* The first step after `step` that ends an epoch, a period or the job. No update reaches across it. */
uint64_t kl_sampler_next_barrier(const kl_job *job, uint64_t step);
/* A commit is a step, or in async mode one slot of one. Commits are numbered from 1, after that of step 0. */
uint64_t kl_sampler_step_commits(const kl_job *job);
uint64_t kl_sampler_commits(const kl_job *job);
/* The epoch and the period that a commit is in. They count from 1, and are 0 up to step 0. */
uint32_t kl_sampler_epoch_of(const kl_job *job, int64_t commit);
uint32_t kl_sampler_period_of(const kl_job *job, int64_t commit);
/* Returns the nearest stride, at least 1, that `max_batch_size` and the next barrier allow. The functions
 * below apply it, and give a slot its records of that many steps together. */
uint32_t kl_sampler_stride(const kl_job *job, uint64_t step, uint32_t stride);
kl_place kl_sampler_place(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot);
kl_task kl_sampler_task(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot);
/* Fills in the indices of a slot's records, for a data set that is shuffled as a whole in each epoch. */
void kl_sampler_records(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot, uint64_t *indices);

#endif
