/* vector.h: sums of gradients. Each kernel gives the same bits on every instruction set. Any alignment. */
#ifndef KL_KERNELS_VECTOR_H
#define KL_KERNELS_VECTOR_H

#include "kernels/kernels.h"

/* "avx2", "neon" or "portable". KILTER_ISA=portable in the environment chooses the last. */
const char *kl_kernels_isa(void);

/* out = x * scale, and out += x * scale (rounded twice). Both tell whether x was tame; out may be x. */
bool kl_vector_scale(float *out, const float *x, float scale, size_t n);
bool kl_vector_scale_add(float *out, const float *x, float scale, size_t n);
/* out += x */
void kl_vector_add(float *out, const float *x, size_t n);
/* out = x + y; out may be x. */
void kl_vector_sum(float *out, const float *x, const float *y, size_t n);
/* In float64, over a fixed number of lanes. */
double kl_vector_sum_squares(const float *x, size_t n);

#endif
