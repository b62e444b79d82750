#include "master/phase.h"

#define TO(phase) (1U << (phase))
#define NEXT_WORK                                                                                            \
    (TO(KL_UPDATING) | TO(KL_LEASING) | TO(KL_RECORDING) | TO(KL_SAVING_BEST) | TO(KL_MOVING) |              \
     TO(KL_AWAITING_CHECKPOINT))

/* Besides these changes, the master may end, or begin a recovery, in any phase but KL_OVER. */
static const unsigned successors[KL_OVER + 1] = {
    [KL_GATHERING] = TO(KL_SEARCHING) | TO(KL_INSTALLING),
    [KL_SEARCHING] = TO(KL_INSTALLING),
    [KL_INSTALLING] = TO(KL_BETWEEN_STEPS),
    [KL_BETWEEN_STEPS] = NEXT_WORK,
    [KL_UPDATING] = NEXT_WORK | TO(KL_BETWEEN_STEPS),
    [KL_LEASING] =
        TO(KL_VERIFYING) | TO(KL_MEASURING) | TO(KL_COMMITTING) | TO(KL_RECORDING) | TO(KL_BETWEEN_STEPS),
    [KL_VERIFYING] = TO(KL_MEASURING) | TO(KL_COMMITTING) | TO(KL_BETWEEN_STEPS),
    [KL_MEASURING] = TO(KL_COMMITTING) | TO(KL_BETWEEN_STEPS),
    [KL_COMMITTING] = TO(KL_LEASING) | TO(KL_BETWEEN_STEPS),
    [KL_RECORDING] = TO(KL_BETWEEN_STEPS),
    [KL_SAVING_BEST] = TO(KL_BETWEEN_STEPS),
    [KL_MOVING] = TO(KL_BETWEEN_STEPS),
    [KL_AWAITING_CHECKPOINT] = TO(KL_EXPORTING) | TO(KL_BETWEEN_STEPS),
};

bool kl_phase_may_follow(kl_phase from, kl_phase to) {
    return from != KL_OVER && (successors[from] | TO(KL_GATHERING) | TO(KL_OVER)) & TO(to);
}
