/* stragglers.h: when a lease is late, and when a worker seems to hang.
 *
 * The slots of a late lease are leased to an idle worker too. The late lease stays valid, so a worker that is
 * only slow loses nothing, and one that is alone is left to finish. Only a worker that sits idle in an
 * evaluation is ended. */
#ifndef KL_MASTER_STRAGGLERS_H
#define KL_MASTER_STRAGGLERS_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    uint32_t hung_evaluations; /* How many workers this master has had ended in one. */
} kl_stragglers;

/* The time after which a lease of so many training slots is late. */
uint64_t kl_slots_patience_us(const kl_step *step, uint32_t slots);
/* Whether a live attempt of any kind of work is late. `late_before` counts the step's earlier late attempts.
 * Call it on every tick. It may set the worker's `hung_us`, which asks the supervisor to end that worker. */
bool kl_stragglers_is_late(kl_stragglers *stragglers, const kl_granted *granted, uint32_t late_before);
/* Logs, once, a worker that has long been busy with work that the job no longer waits for. When the job is
 * done there is no later chance, so a shorter time is enough. */
void kl_report_if_stuck(kl_context *ctx, kl_member *worker, bool job_is_done);

#endif
