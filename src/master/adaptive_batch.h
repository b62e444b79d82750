/* adaptive_batch.h: --max-batch-size. Plans the stride of each update, and estimates the gradient noise.
 *
 * Only the choice of strides depends on timing. Given the strides, the noise scale and the gain follow from
 * the gradients, with no libm but sqrt, so replaying a schedule gives the same bytes. In a job with no
 * maximum batch size, every function here does nothing. */
#ifndef KL_MASTER_ADAPTIVE_BATCH_H
#define KL_MASTER_ADAPTIVE_BATCH_H

#include "autoscale/goodput.h"
#include "job/slot_weight.h"
#include "master/context.h"

typedef struct {
    kl_context *ctx;
    kl_goodput *model; /* The autoscaler's. This module keeps its noise and its largest stride current. */
    kl_batch_schedule
        plan; /* After a rollback it reaches beyond the last commit, and the replay follows it. */
} kl_adaptive_batch;

/* Takes the plan from the control record. */
void kl_adaptive_batch_recall(kl_adaptive_batch *batch);
/* Sets the stride of the training step that is about to be leased, and whether it is sampled. */
void kl_adaptive_batch_plan_step(kl_adaptive_batch *batch, kl_step_plan *step);
/* Adds the step's stride, noise and gain to the commit that is being made, whose step and optimizers must be
 * set. In a sampled step with a finite gradient, `squares` is that gradient's sum of squares. */
void kl_adaptive_batch_fill_commit(kl_adaptive_batch *batch, kl_commit *commit, double squares,
                                   const kl_slot_totals *totals);

bool kl_adaptive_batch_may_change(const kl_adaptive_batch *batch);
/* Call it after a commit, when the model has a new timing with so many workers. */
void kl_adaptive_batch_consider_change(kl_adaptive_batch *batch, uint32_t workers);

/* Adds its fields to a status or a result. */
void kl_adaptive_batch_describe(const kl_adaptive_batch *batch, json_t *json);

#endif
