/* epoch_records.h: stores the metrics of each period, in a job that evaluates or logs any. A period is an
 * epoch, unless the job evaluates by steps.
 *
 * Invariant 10: no step of a period is leased until the period before it has its record. A successor
 * therefore never finds the job past a period without one. A replay skips the evaluations that have one,
 * unless the job has a monitor. */
#ifndef KL_MASTER_EPOCH_RECORDS_H
#define KL_MASTER_EPOCH_RECORDS_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    uint32_t last;     /* The last period that has a record, counted from 1. */
    uint64_t retry_us; /* When a write that failed is to be tried again, or 0. */
    kl_error fault;    /* Why it failed. */

    kl_master_task task;
    uint32_t writing; /* The period that `record` is of. */
    json_t *record;
} kl_epoch_records;

void kl_epoch_records_free(kl_epoch_records *epochs);
/* Whether the last commit ends a period that needs a record and has none. */
bool kl_epoch_records_are_due(const kl_epoch_records *epochs);
/* Starts to store the record of the period that the last commit ends. `task` must not be busy. */
void kl_epoch_records_write(kl_epoch_records *epochs, const kl_metrics *evaluation);
/* Call it when `task` has ended. */
void kl_epoch_records_on_written(kl_epoch_records *epochs);
/* Starts a failed write again if it is time to. `task` must not be busy. */
void kl_epoch_records_retry(kl_epoch_records *epochs);
/* What messages call a period. */
const char *kl_epoch_records_unit(const kl_epoch_records *epochs);

/* In a job with a monitor, an evaluation's figures are of the validation data, except those named
 * "test/NAME". The caller owns the result, which has one kind or the other. */
json_t *kl_evaluation_to_json(const kl_metrics *figures, bool test);

#endif
