#include "sim/failure.h"

const char *sim_failure_text(sim_failure failure) {
    static const char *const texts[] = {
        [SIM_NO_FAILURE] = "nothing failed",
        [SIM_WAITS_FOR_THE_DEAD] = "the job is wedged on a dead process",
        [SIM_WAITS_FOR_THE_HUNG] = "the job is wedged on a worker that hangs",
        [SIM_ENDLESS_KILLS] = "the job is wedged on a slot that kills every worker",
        [SIM_STAGING_FULL] = "the job is wedged on a server that has no room for gradients",
        [SIM_WEDGED] = "the job is wedged",
        [SIM_SLOT_BLAMED] = "the job failed and blamed an innocent slot",
        [SIM_JOB_FAILED] = "the job failed",
        [SIM_PROCESS_FAILED] = "a process failed",
        [SIM_RELEASED_EARLY] = "a member was released before the model was durable",
        [SIM_WRONG_VERSION] = "a worker pulled the wrong version",
        [SIM_FORKED] = "the partitions have different histories",
        [SIM_MISCOUNTED] = "a record was lost or repeated",
        [SIM_TOO_STALE] = "a gradient was older than the bound",
        [SIM_WRONG_EVALUATION] = "an evaluation is missing or wrong",
        [SIM_WRONG_BEST] = "the job stopped at the wrong step, or its model is not the best",
        [SIM_UNREADABLE_MODEL] = "the model cannot be read",
        [SIM_DIFFERENT_MODEL] = "the model differs from that of an undisturbed job",
        [SIM_REPLAYED] = "steps were replayed",
        [SIM_WAITS_FOR_A_JOINER] = "workers stood idle while another loaded a snapshot",
        [SIM_JOINER_LEFT_BEHIND] = "a worker needed a second snapshot to join",
        [SIM_BROKEN_INVARIANT] = "the master broke an invariant",
    };
    return texts[failure];
}
