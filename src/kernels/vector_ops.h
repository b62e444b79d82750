/* vector_ops.h: sums of gradients. Each kernel gives the same bits on every instruction set. Any alignment.
 */
#ifndef KL_KERNELS_VECTOR_OPS_H
#define KL_KERNELS_VECTOR_OPS_H

#include "kernels/kernels.h"

/* These compute out = x * scale and out += x * scale, rounding the product and the sum separately. Both
 * return whether all of x is within KL_MAX_GRADIENT. `out` may be `x`. */
bool kl_vector_scale(float *out, const float *x, float scale, size_t n);
bool kl_vector_scale_add(float *out, const float *x, float scale, size_t n);
/* out += x */
void kl_vector_add(float *out, const float *x, size_t n);
/* out = x + y; out may be x. */
void kl_vector_sum(float *out, const float *x, const float *y, size_t n);
/* It sums in float64, over a fixed number of lanes. */
double kl_vector_sum_squares(const float *x, size_t n);

#endif
