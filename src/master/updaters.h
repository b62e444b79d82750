/* updaters.h: in a job whose workers run the update, knows where each worker is, and what they need next.
 *
 * After each commit the workers update their copies, and report where they have come to: the end of the step,
 * another pass over its batch, or a call that one of them is to run for all. This module sends them the end
 * of the log (worker/updater.h), chooses who runs a call, and compares their digests.
 *
 * Invariant 16: in such a job, only a snapshot is checkpointed.
 * Invariant 17: a worker is leased nothing but step 0 unless it has reported from the end of the log. */
#ifndef KL_MASTER_UPDATERS_H
#define KL_MASTER_UPDATERS_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    /* The log ends with this commit and these values. */
    uint64_t commit_hash;
    kl_buf values;
    uint64_t since_us;       /* When it last grew. */
    uint64_t first_ready_us; /* When the first worker was then ready for a lease, or 0. */
    uint64_t snapshot_us;    /* How long the last snapshot took. */
    bool others_go_on;       /* The log ends with a snapshot that the workers with the state need not load. */
    uint64_t runner;         /* The worker that runs the open call, or KL_NOBODY. */
    bool wants_digests;
    bool stops;             /* When the workers were last gathered, they had made the step the job's last. */
    int64_t compares_until; /* Digests are compared after every step up to this one. */

    uint64_t present_us; /* When some worker last had the state, or else when this master settled. */
    bool has_seen_state;
    uint32_t hangs; /* How often a worker has been passed by since the job was first at `hang_step`. */
    int64_t hang_step;
    uint32_t disagreements;
    bool disagree; /* They differ now, so the job must go back to a checkpoint. */
} kl_updaters;

/* Every function does nothing in a job whose servers run the optimizer. */
void kl_updaters_free(kl_updaters *updaters);

/* Tells the workers of the last commit. Call it after every commit, and when a recovery has settled. */
void kl_updaters_announce(kl_updaters *updaters);
/* For a worker that joins outside a recovery, after it has been sent the map. */
void kl_updaters_greet(kl_updaters *updaters, kl_member *worker);
/* Call it outside recoveries. Returns the server that every worker now blames, or NULL. */
kl_member *kl_updaters_on_position(kl_updaters *updaters, kl_member *worker, const kl_position *position);
/* Passes by workers that hang, and finds another runner for a call. Call it on every tick outside recoveries.
 */
void kl_updaters_watch(kl_updaters *updaters);

typedef enum {
    KL_UPDATERS_AWAITED,
    KL_UPDATERS_GONE,      /* No worker has the state, and none is there to be given it. */
    KL_UPDATERS_LOST,      /* The state is lost, or the workers' copies differ: the job must roll back. */
    KL_UPDATERS_WANT_PASS, /* They go over the last step's batch again. */
    KL_UPDATERS_IN_NEXT_STEP,
    KL_UPDATERS_WANT_SNAPSHOT,
    KL_UPDATERS_BETWEEN_STEPS,
} kl_updaters_need;

/* Says what comes next, once the workers are ready or late. `for_checkpoint` asks for a snapshot. */
kl_updaters_need kl_updaters_gather(kl_updaters *updaters, bool for_checkpoint);
/* Marks the workers that may be leased the current step's work. Returns false if the step must be given up,
 * so that the workers are gathered again. */
bool kl_updaters_choose_workers(kl_updaters *updaters, bool for_checkpoint);
/* Whether the step's commit must wait for a worker that loads the snapshot. The commit would change the
 * buffers, and the servers answer only for their last version. */
bool kl_updaters_hold_commit(const kl_updaters *updaters);
/* Whether the state would be lost with this worker, which has asked to leave. */
bool kl_updaters_need_worker(const kl_updaters *updaters, const kl_member *worker);
/* A worker that the job is waiting for, or NULL. */
const kl_member *kl_updaters_awaited(const kl_updaters *updaters);

#endif
