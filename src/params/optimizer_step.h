/* optimizer_step.h: applies an optimizer to weights. The same bits on every CPU: no libm beyond sqrt. */
#ifndef KL_PARAMS_OPTIMIZER_STEP_H
#define KL_PARAMS_OPTIMIZER_STEP_H

#include <stddef.h>
#include <stdint.h>

#include "kernels/kernels.h"
#include "kilter/optimizer.h"

/* `values` is n weights, then kl_optimizer_state_count arrays of n floats. This sets the state to its start.
 */
void kl_update_reset(const kl_optimizer *optimizer, float *values, size_t n);
/* Applies update number `count` (from 1), with gradient * scale. */
void kl_update_apply(const kl_optimizer *optimizer, uint64_t count, float scale, float *values,
                     const float *gradient, size_t n);
/* That update as the kernels take it, for those who apply it to many rows. */
kl_update_params kl_update_rule(const kl_optimizer *optimizer, uint64_t count, float scale);

#endif
