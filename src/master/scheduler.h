/* scheduler.h: gets every slot of one step computed once, by whichever workers there are.
 *
 * It leases slots to idle workers and accepts the first attempt that comes back for each. The slots of a
 * worker that fails, is lost or is late are leased again. master/step.h has the state that others may read.
 */
#ifndef KL_MASTER_SCHEDULER_H
#define KL_MASTER_SCHEDULER_H

#include "master/poison.h"
#include "master/stragglers.h"

typedef struct {
    kl_context *ctx;
    kl_poison *poison;
    kl_stragglers *stragglers;
    kl_step step;
    uint32_t covered; /* The slots of the accepted attempts. */
    bool open;        /* Some slot may need a worker. */
    bool leased;      /* Some slot of this step has been leased. */
    uint64_t last_attempt;
    uint64_t first_worker_us; /* When the first worker joined, or 0. */
    bool started;             /* The wait for the job's workers at its start is over. */
} kl_scheduler;

void kl_scheduler_free(kl_scheduler *scheduler);

/* Begins a step, and leases nothing yet. Returns true if it changes the usual stride. */
bool kl_scheduler_begin(kl_scheduler *scheduler, kl_step_plan plan);
/* Leases what it can. It returns at once if no slot is open, so it may be called after every event. */
void kl_scheduler_lease(kl_scheduler *scheduler);
/* Whether there is something to commit: every slot, or in async mode any one. */
bool kl_scheduler_is_covered(const kl_scheduler *scheduler);
/* In async mode, after a commit: forgets the committed attempt, and keeps the live ones. */
void kl_scheduler_continue_lanes(kl_scheduler *scheduler);
/* Forgets all attempts. Their workers stay busy until they answer. */
void kl_scheduler_cancel(kl_scheduler *scheduler);
/* Marks the attempts that have become late. Call it on every tick. */
void kl_scheduler_find_stragglers(kl_scheduler *scheduler);

/* Counts a lease that another module sends to the worker, and returns the number for its attempt. */
uint64_t kl_scheduler_occupy(kl_scheduler *scheduler, kl_member *worker);
/* Call it for every answer to a lease, before anything else. Returns false if the worker had none. */
bool kl_scheduler_on_answer(kl_member *worker);
/* The worker's live attempt with that number, or NULL. It is valid until the attempts next change. */
kl_granted *kl_scheduler_find(kl_scheduler *scheduler, const kl_member *worker, kl_generation generation,
                              uint64_t number);
/* Returns false, and accepts nothing, if the results in `done` are malformed. */
bool kl_scheduler_accept(kl_scheduler *scheduler, kl_granted *granted, const kl_message *done);
/* Withdraws the attempt. Returns the server that it blames if every worker has now failed in this step, so
 * that the server must be the one at fault; otherwise NULL. */
kl_member *kl_scheduler_on_failed(kl_scheduler *scheduler, kl_member *worker, const kl_message *failed);

void kl_scheduler_on_worker_joined(kl_scheduler *scheduler, const kl_member *worker);
/* The worker must have been removed from the members, and not yet freed. */
void kl_scheduler_on_lost_worker(kl_scheduler *scheduler, const kl_member *worker);

#endif
