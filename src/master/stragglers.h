/* stragglers.h: when a lease is late, and when a worker seems to hang.
 *
 * The slots of a late lease are leased to an idle worker too. The late lease stays valid, so a worker that is
 * only slow loses nothing, and one that is alone is left to finish. */
#ifndef KL_MASTER_STRAGGLERS_H
#define KL_MASTER_STRAGGLERS_H

#include "master/context.h"

/* The time after which a lease of so many training slots is late. */
uint64_t kl_slots_patience_us(const kl_step *step, uint32_t slots);
/* The same for a live attempt of any kind of work. `late_before` counts the step's earlier late attempts. */
uint64_t kl_attempt_patience_us(const kl_context *ctx, const kl_granted *granted, uint32_t late_before);
/* Logs, once, a worker that has long been busy with work that the job no longer waits for. When the job is
 * done there is no later chance, so a shorter time is enough. */
void kl_report_if_stuck(kl_context *ctx, kl_member *worker, bool job_is_done);

#endif
