/* slot_weight.h: makes the whole batch's gradient and loss from those of its slots.
 *
 * A slot's weight is what its loss was divided by: by default its records, but for a padded loss its labels.
 * No worker knows the others' weights, so each multiplies its gradient by its weight over the step's records,
 * and the commit's scale corrects the sum. With the default weights that scale is exactly 1. */
#ifndef KL_JOB_SLOT_WEIGHT_H
#define KL_JOB_SLOT_WEIGHT_H

#include "job/sampler.h"

/* Beyond these, a weighted gradient would lose its digits in float32, or count as not finite. */
#define KL_LEAST_WEIGHT 1e-20
#define KL_MOST_WEIGHT 1e12

/* The totals of a commit's slots. Start with them zeroed. */
typedef struct {
    uint64_t records;
    double weight, weighted_loss; /* Of the slots whose losses are means. */
    uint32_t sums;                /* The number of slots whose losses are sums. */
    double summed_loss;
} kl_slot_totals;

/* What a worker multiplies a slot's gradient by. `weight` is as in kl_client_weigh. */
float kl_slot_factor(const kl_job *job, kl_place place, double weight);

/* Slots must be added in their order, so that the totals do not depend on who computed what. */
void kl_slot_totals_add(kl_slot_totals *totals, uint32_t records, double weight, double loss);
/* False if some losses are sums and others means, which no one scale can put together. */
bool kl_slot_totals_agree(const kl_slot_totals *totals);
/* What the sum of the slots' gradients must be multiplied by. */
double kl_slot_totals_scale(const kl_slot_totals *totals, const kl_job *job, uint32_t step_records);
/* False if every slot's weight was 0, so that the step has no loss. */
bool kl_slot_totals_have_loss(const kl_slot_totals *totals);
/* The whole batch's loss, or NaN if it has none. */
double kl_slot_totals_loss(const kl_slot_totals *totals);

#endif
