/* phase.h: what the master is waiting for, and what may come after it. Only master.c changes the phase.
 *
 * Invariant 1: no event ends in KL_BETWEEN_STEPS or KL_COMMITTING, because neither waits for anything. */
#ifndef KL_MASTER_PHASE_H
#define KL_MASTER_PHASE_H

#include <stdbool.h>

typedef enum {
    KL_GATHERING,  /* The servers have been fenced, and are reporting what they hold. */
    KL_SEARCHING,  /* They hold no whole model, so a task is looking for the newest sound checkpoint. */
    KL_INSTALLING, /* The holders are installing the new generation. */

    KL_BETWEEN_STEPS,
    KL_UPDATING,  /* Workers that run the update are doing that, or are loading a snapshot. */
    KL_LEASING,   /* Workers are computing the slots of a step, the initial weights or an evaluation. */
    KL_VERIFYING, /* Other workers are computing the same slots again. */
    KL_MEASURING, /* The holders are summing the gradient's squares, for clipping or the noise scale. */
    KL_COMMITTING,
    KL_RECORDING,   /* A period's metrics are being stored. */
    KL_SAVING_BEST, /* The weights of a new best are being checkpointed. */
    KL_MOVING,      /* New holders are copying the last changes to the partitions that they gain. */

    KL_AWAITING_CHECKPOINT, /* Before the job stops or finishes, or its last holder leaves. */
    KL_EXPORTING,           /* The model file and the result are being written. */
    KL_OVER,
} kl_phase;

bool kl_phase_may_follow(kl_phase from, kl_phase to);

static inline bool kl_phase_is_recovering(kl_phase phase) { return phase <= KL_INSTALLING; }

#endif
