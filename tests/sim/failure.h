/* failure.h: the ways in which a simulated job can go wrong. */
#ifndef KL_SIM_FAILURE_H
#define KL_SIM_FAILURE_H

typedef enum {
    SIM_NO_FAILURE,
    SIM_WAITS_FOR_THE_DEAD, /* wedged, and the master still counts on a process that has died */
    SIM_WAITS_FOR_THE_HUNG, /* wedged, with a worker that heartbeats but never answers */
    SIM_ENDLESS_KILLS,      /* wedged, and one slot keeps getting its workers killed */
    SIM_STAGING_FULL,       /* wedged, and servers keep refusing gradients for lack of room */
    SIM_WEDGED,             /* for any other cause */
    SIM_SLOT_BLAMED,        /* the job failed, and the master names an innocent slot as the cause */
    SIM_JOB_FAILED,         /* for any other cause */
    SIM_PROCESS_FAILED,
    SIM_RELEASED_EARLY,
    SIM_WRONG_VERSION,
    SIM_FORKED,
    SIM_MISCOUNTED,
    SIM_TOO_STALE,
    SIM_WRONG_EVALUATION,
    SIM_WRONG_BEST,
    SIM_UNREADABLE_MODEL,
    SIM_DIFFERENT_MODEL,
    SIM_REPLAYED,
    SIM_WAITS_FOR_A_JOINER,
    SIM_JOINER_LEFT_BEHIND,
    SIM_BROKEN_INVARIANT,
} sim_failure;

const char *sim_failure_text(sim_failure failure);

#endif
