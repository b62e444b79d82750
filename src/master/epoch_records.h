/* epoch_records.h: stores the metrics of each epoch, in a job that evaluates or logs any.
 *
 * Invariant 10: no step of an epoch is leased until the epoch before it has its record. A successor therefore
 * never finds the job past an epoch without one, and a replay skips the evaluations that have one. */
#ifndef KL_MASTER_EPOCH_RECORDS_H
#define KL_MASTER_EPOCH_RECORDS_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    uint32_t last;     /* The last epoch that has a record, counted from 1. */
    uint64_t retry_us; /* When a write that failed is to be tried again, or 0. */
    kl_error fault;    /* Why it failed. */

    kl_master_task task;
    uint32_t writing; /* The epoch that `record` is of. */
    json_t *record;
} kl_epoch_records;

void kl_epoch_records_free(kl_epoch_records *epochs);
/* Whether the last commit ends an epoch that needs a record and has none. */
bool kl_epoch_records_are_due(const kl_epoch_records *epochs);
/* Starts to store the record of the epoch that the last commit ends. `task` must not be busy. */
void kl_epoch_records_write(kl_epoch_records *epochs, const kl_metrics *evaluation);
/* Call it when `task` has ended. */
void kl_epoch_records_on_written(kl_epoch_records *epochs);
/* Starts a failed write again if it is time to. `task` must not be busy. */
void kl_epoch_records_retry(kl_epoch_records *epochs);

#endif
