/* sums.h: the kernels behind vector_ops.h, compiled once for each instruction set. */
#ifndef KL_KERNELS_SUMS_H
#define KL_KERNELS_SUMS_H

#include "kernels/kernels.h"
#include "kernels/simd.h"

INLINE void scale_lanes(float *out, const float *x, float scale, bool add, mask *out_of_range, size_t i,
                        size_t n) {
    vec value = load(x + i, n);
    *out_of_range |= beyond(value, KL_MAX_GRADIENT);
    store(out + i, add ? load(out + i, n) + value * scale : value * scale, n);
}

INLINE bool scale_all(float *out, const float *x, float scale, bool add, size_t n) {
    mask out_of_range = {0};
    FOR_LANES(n, scale_lanes, out, x, scale, add, &out_of_range);
    int32_t any = 0;
    for (int lane = 0; lane < LANES; lane++) any |= out_of_range[lane];
    return !any;
}

KERNEL bool kernel_scale(float *out, const float *x, float scale, size_t n) {
    return scale_all(out, x, scale, false, n);
}

KERNEL bool kernel_scale_add(float *out, const float *x, float scale, size_t n) {
    return scale_all(out, x, scale, true, n);
}

INLINE void add_lanes(float *out, const float *x, const float *y, size_t i, size_t n) {
    store(out + i, load(x + i, n) + load(y + i, n), n);
}

KERNEL void kernel_add(float *out, const float *x, const float *y, size_t n) {
    FOR_LANES(n, add_lanes, out, x, y);
}

/* Element i goes to sum i % SUMS, whatever the width of a vector. The compiler vectorises this. */
KERNEL double kernel_sum_squares(const float *values, size_t n) {
    enum { SUMS = 16 };
    const loose_float *x = (const loose_float *)values;
    double sums[SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + SUMS <= n; i += SUMS) {
#pragma GCC unroll 16
        for (size_t k = 0; k < SUMS; k++) sums[k] += (double)x[i + k] * x[i + k];
    }
    for (; i < n; i++) sums[i % SUMS] += (double)x[i] * x[i];
    for (size_t k = 0; k < SUMS; k++) total += sums[k];
    return total;
}

#endif
