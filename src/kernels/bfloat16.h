/* bfloat16.h: conversions to and from the upper half of a float32, which has the same range and 8 bits of
 * precision. Rounding is to nearest, ties to even, in integer arithmetic. Values must be within
 * KL_MAX_GRADIENT, and may have any alignment. */
#ifndef KL_KERNELS_BFLOAT16_H
#define KL_KERNELS_BFLOAT16_H

#include <stddef.h>
#include <stdint.h>

void kl_bfloat_round(float *x, size_t n);
/* Unless `residual` is NULL, it is added to x first, and then receives the rounding error (error
 * feedback). */
void kl_bfloat_pack(uint16_t *out, const float *x, float *residual, size_t n);
void kl_bfloat_unpack(float *out, const uint16_t *x, size_t n);

#endif
