/* optimizer_step.h: applies an optimizer to weights. It gives the same bits on every CPU, and so uses nothing
 * from libm but sqrt. Any thread may call. */
#ifndef KL_PARAMS_OPTIMIZER_STEP_H
#define KL_PARAMS_OPTIMIZER_STEP_H

#include <stddef.h>
#include <stdint.h>

#include "kernels/kernels.h"
#include "kilter/optimizer.h"

/* Sets the optimizer's state to its start. `values` has n weights, and then kl_optimizer_state_count arrays
 * of n floats. */
void kl_update_reset(const kl_optimizer *optimizer, float *values, size_t n);
/* The same for weights that are already trained, which the optimizer is to go on from. */
void kl_update_adopt(const kl_optimizer *optimizer, float *values, size_t n);
/* Applies update number `count` (from 1), with gradient * scale. */
void kl_update_apply(const kl_optimizer *optimizer, uint64_t count, float scale, float *values,
                     const float *gradient, size_t n);
/* Returns that update in the form that the kernels take, for a caller that applies it to many rows. */
kl_update_params kl_update_rule(const kl_optimizer *optimizer, uint64_t count, float scale);

#endif
