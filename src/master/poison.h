/* poison.h: finds a slot that kills every worker that takes it, without blaming one for preemptions.
 *
 * The slots of a lost worker become suspects, and each is then leased alone. A slot fails the job once three
 * workers have crashed with it alone.
 *
 * But only a supervisor can say that a worker crashed. To the master, the OOM killer and a preemption both
 * look like a connection that closes. They differ in that a preemption strikes a worker whatever it is doing,
 * and a poison slot only the worker that has it. So once a slot has lost a few workers in turn, it is put on
 * trial: before each further try, all workers stay idle for longer than any of them lasted with it. If an
 * idle worker is lost, the slot is cleared. It is poison if workers always outlive the pause, and never the
 * slot. */
#ifndef KL_MASTER_POISON_H
#define KL_MASTER_POISON_H

#include "master/context.h"

/* A worker that was lost while it had slots. It counts against a slot only if the worker had no other. */
typedef struct {
    uint64_t worker, launch, joined_us, lost_us;
    kl_assignment held;
    bool crashed; /* Its supervisor has said so. */
    bool killed;  /* It died without notice, and nothing has shown that to be a preemption. */
} kl_strike;

typedef struct {
    kl_context *ctx;
    KL_LIST(kl_strike) strikes; /* The oldest come first. */
    bool suspect[KL_MAX_SLOTS]; /* For each slot of the step that is being leased. */
    uint32_t accused;           /* The slot that is on trial, if `pause_us` is not 0. */
    uint64_t pause_us;          /* How long workers stay idle before each try of it. */
    uint64_t last_kill_us;
} kl_poison;

void kl_poison_free(kl_poison *poison);

/* Brings `suspect` and the trial up to date for a new step. */
void kl_poison_begin_step(kl_poison *poison);
/* Whether no slot may be leased yet, because of the pause before a try. */
bool kl_poison_pauses(const kl_poison *poison);
/* These slots of that step have been computed, so they are harmless. */
void kl_poison_clear_slots(kl_poison *poison, int64_t step, kl_attempt done);

/* These two fail the job if they prove a slot to be poison. A crashed worker must have been lost first. */
void kl_poison_on_lost_worker(kl_poison *poison, const kl_member *worker);
void kl_poison_on_crash(kl_poison *poison, uint64_t launch);
/* A worker has joined. If it was lost before, it had only lost its connection. */
void kl_poison_on_worker_joined(kl_poison *poison, uint64_t id);

/* Adds the fields "poison" and "suspect" to a status, if there is either. */
void kl_poison_describe(const kl_poison *poison, json_t *status);

#endif
