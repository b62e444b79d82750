/* step.h: the work that is being leased, and what has come back so far. Only scheduler.c changes it.
 *
 * Invariant 3: attempts are in the order of their numbers, and an accepted one overlaps no other attempt.
 * Invariant 4: an attempt is live only in KL_LEASING, and its worker is then a member that is busy. */
#ifndef KL_MASTER_STEP_H
#define KL_MASTER_STEP_H

#include "master/members.h"

/* An attempt that has been leased and not withdrawn. It is live until it is accepted. */
typedef struct {
    kl_attempt attempt;
    int64_t step, version;
    kl_member *worker; /* NULL once it is accepted. */
    size_t tally;      /* As in kl_member, which may be gone before the commit. */
    uint64_t start_us;
    uint32_t queued; /* The slots that its worker must compute to finish it, counting earlier leases. */
    bool late;       /* Another worker may be given the same slots. */
} kl_granted;

typedef struct {
    double loss, squares;
    double weight; /* As in job/slot_weight.h. */
    uint32_t records;
    kl_metrics metrics;
} kl_slot_result;

/* What is decided about a step before it is leased. */
typedef struct {
    kl_work work;
    int64_t number;  /* Its position in the data. In async mode, that of the attempt accepted last. */
    uint32_t stride; /* As in job/batch_schedule.h. */
    bool amends;     /* Its commit has the same step as the last. */
    bool cut_short;  /* The end of the epoch or a change of batch size makes the stride less than planned. */
    bool sampled;    /* It contributes to the noise scale. */
    bool verified;   /* Every slot is computed twice. */
} kl_step_plan;

typedef struct {
    kl_step_plan plan;
    bool per_lane; /* It is training in async mode, where each slot is committed alone. */
    uint64_t since_us;
    uint32_t slot_count;
    KL_LIST(kl_granted) granted;
    bool leased_again; /* Slots were leased in several rounds, so live attempts may overlap. */

    /* The results of the accepted attempts. */
    kl_slot_result *slots;
    bool is_finite;
    double squares; /* Of the last attempt's gradient, in async mode with clipping. */
    kl_optimizers
        tuned; /* The worker's changes to the optimizers' settings. It is empty if there are none. */

    kl_buf digests; /* Those of a snapshot. */

    /* These carry over from step to step. Each is 0 until it is known. */
    uint32_t usual_stride;  /* The last stride that was not cut short. */
    uint64_t slot_us;       /* A moving average of the time that a slot takes. */
    uint64_t evaluation_us; /* The longest that an evaluation has taken under this master. */
} kl_step;

/* The index in `granted` of the first accepted attempt. There must be one. */
static inline size_t kl_step_first_accepted(const kl_step *step) {
    size_t index = 0;
    while (step->granted.at[index].worker) index++;
    return index;
}

#endif
