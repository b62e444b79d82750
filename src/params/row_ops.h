/* row_ops.h: copies and sums of one row, which is too short to be worth a call or the widest vectors. */
#ifndef KL_PARAMS_ROW_OPS_H
#define KL_PARAMS_ROW_OPS_H

#include "kernels/simd.h"

INLINE void copy_lanes(float *to, const float *from, size_t i, size_t n) {
    store(to + i, load(from + i, n), n);
}

INLINE void sum_lanes(float *to, const float *x, const float *y, size_t i, size_t n) {
    store(to + i, load(x + i, n) + load(y + i, n), n);
}

INLINE void kl_row_copy(float *to, const float *from, size_t width) {
    FOR_LANES(width, copy_lanes, to, from);
}
INLINE void kl_row_sum(float *to, const float *x, const float *y, size_t width) {
    FOR_LANES(width, sum_lanes, to, x, y);
}

#endif
