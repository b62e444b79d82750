/* committer.h: turns a covered step into the next commit, and sends that to the holders. It owns the job's
 * version, its position in the data, its totals and its decisions, which are all in the last commit.
 *
 * Invariant 13: `bytes` is the encoding of `commit`, and within a generation the step never falls. */
#ifndef KL_MASTER_COMMITTER_H
#define KL_MASTER_COMMITTER_H

#include "master/adaptive_batch.h"

typedef struct {
    kl_context *ctx;
    kl_adaptive_batch *batch;
    kl_commit commit; /* Its step must start as KL_NO_VERSION. */
    kl_buf bytes;
    double *squares; /* The sum of squares of the step's gradient, for each partition. */
} kl_committer;

void kl_committer_free(kl_committer *committer);

/* Continues from the last commit of the chain that a recovery has installed. False if the job has failed. */
bool kl_committer_restore(kl_committer *committer, kl_span chain);

/* Asks the holders for the norm of the covered step's gradient, if the commit needs it. Returns whether it
 * did; the commit must then wait until no server owes an answer. */
bool kl_committer_measure(kl_committer *committer);
/* Returns false if the server broke the protocol. */
bool kl_committer_on_norms(kl_committer *committer, kl_member *server, kl_span norms);

/* Returns false if the job has failed, as when training diverges. The commit carries the losses of the steps
 * after `kept_step`, which are not yet in the job's history. */
bool kl_committer_commit(kl_committer *committer, int64_t kept_step, bool stops);
/* Commits a decision about the last commit's version, between steps. With `stops`, that step is the job's
 * last.
 */
void kl_committer_amend(kl_committer *committer, const kl_validation *validation, bool stops);

#endif
