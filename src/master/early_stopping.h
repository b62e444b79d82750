/* early_stopping.h: judges each evaluation of a job with a monitor: is it a new best, and does the job stop?
 *
 * The verdict counts only once it has amended the last commit. Until then it may be lost with the master, and
 * the successor evaluates the same weights again.
 *
 * Invariant 14: in a job with a monitor, no step is leased, and no model exported, while the last commit ends
 * a period and lacks its verdict.
 * Invariant 15: a commit names a best step only together with a finished checkpoint of that step. */
#ifndef KL_MASTER_EARLY_STOPPING_H
#define KL_MASTER_EARLY_STOPPING_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    uint64_t judged_hash; /* The commit that the next fields are about. */
    kl_validation verdict;
    bool stops;
} kl_early_stopping;

/* Whether the last commit still needs a verdict. */
bool kl_early_stopping_is_due(const kl_early_stopping *stopping);
/* Judges an evaluation of the last commit. It fails the job if the monitored figure is not there. */
void kl_early_stopping_judge(kl_early_stopping *stopping, const kl_metrics *figures);
/* Whether `verdict` is about the last commit, and has yet to amend it. */
bool kl_early_stopping_has_verdict(const kl_early_stopping *stopping);
/* Whether that verdict is a new best, and the newest checkpoint is not yet of its weights. */
bool kl_early_stopping_needs_checkpoint(const kl_early_stopping *stopping);
/* Completes the verdict with its checkpoint, and logs it. The caller then commits it. */
const kl_validation *kl_early_stopping_conclude(kl_early_stopping *stopping);
/* Adds the fields that the status and the result share. */
void kl_early_stopping_describe(const kl_context *ctx, json_t *json);

#endif
