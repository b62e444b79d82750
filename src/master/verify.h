/* verify.h: --verify. Before a chosen step is committed, other workers compute its attempts again and send
 * only digests of their gradients. Where two differ a third decides, and the step is done again without the
 * worker that was wrong.
 *
 * Invariant 12: the votes on an attempt come from different workers. */
#ifndef KL_MASTER_VERIFY_H
#define KL_MASTER_VERIFY_H

#include "master/scheduler.h"

typedef struct {
    uint64_t worker, launch, digest;
    uint32_t pid;
} kl_vote;

/* An accepted attempt, and the digests of those who have computed its slots. The first is its own worker's.
 */
typedef struct {
    kl_attempt attempt; /* It has the number of the lease that is out. */
    kl_member *asked;   /* The worker that has that lease, or NULL. */
    uint64_t asked_us;  /* When it was asked, or since when the check has waited for a worker. */
    uint32_t times_late;
    kl_vote votes[3];
    uint32_t vote_count;
    bool confirmed;
} kl_check;

typedef struct {
    kl_context *ctx;
    kl_scheduler *scheduler;
    KL_LIST(kl_check) checks;
} kl_verifier;

void kl_verifier_free(kl_verifier *verifier);

/* Whether the next update is one of those to verify. They are spread evenly over the job. */
bool kl_verifier_is_due(const kl_verifier *verifier);
void kl_verifier_add(kl_verifier *verifier, const kl_member *worker, kl_attempt attempt, uint64_t digest);
/* Call it once the step is covered. Leases the checks that it can, and returns whether all are confirmed. */
bool kl_verifier_lease(kl_verifier *verifier);
/* Forgets all checks. */
void kl_verifier_cancel(kl_verifier *verifier);

/* The check that the worker has been asked for, or NULL. */
kl_check *kl_verifier_find(const kl_verifier *verifier, const kl_member *worker);
/* Counts the asked worker's vote. Returns the id of a worker that it proves faulty, or 0. The caller must
 * then dismiss that worker, if it is still a member, and redo the step. Three different digests fail the job.
 */
uint64_t kl_verifier_vote(kl_verifier *verifier, kl_check *check, uint64_t digest);

#endif
