/* simd.h: a vector of floats. The includer may first define LANES, and LANES_TARGET and LANES_ROOT for an
 * instruction set. Every operation rounds each lane as IEEE 754 says, so no result depends on the width. */
#ifndef KL_KERNELS_SIMD_H
#define KL_KERNELS_SIMD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#define LANES 4
#define LANES_TARGET
#endif

#define KERNEL static inline LANES_TARGET
#define INLINE static inline __attribute__((always_inline)) LANES_TARGET

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t mask __attribute__((vector_size(LANES * sizeof(float))));
typedef float loose_float __attribute__((aligned(1), may_alias));

/* `n` is a constant: LANES, 4 or 1. The other lanes are 0. */
INLINE vec load(const float *from, size_t n) {
    const loose_float *x = (const loose_float *)from;
    if (n == 1) return (vec){x[0]};
    if (n < LANES) return (vec){x[0], x[1], x[2], x[3]};
    vec all;
    memcpy(&all, x, sizeof all);
    return all;
}

INLINE void store(float *to, vec x, size_t n) { memcpy((loose_float *)to, &x, n * sizeof(float)); }

/* Runs step(..., i, lanes) over 0 <= i < n, in the widest pieces that fit. */
#define FOR_LANES(n, step, ...)                                                                              \
    do {                                                                                                     \
        size_t i_ = 0;                                                                                       \
        for (; i_ + LANES <= (n); i_ += LANES) step(__VA_ARGS__, i_, LANES);                                 \
        for (; i_ + 4 <= (n); i_ += 4) step(__VA_ARGS__, i_, 4);                                             \
        for (; i_ < (n); i_++) step(__VA_ARGS__, i_, 1);                                                     \
    } while (0)

INLINE vec root(vec x) {
#ifdef LANES_ROOT
    return LANES_ROOT(x);
#else
    return (vec){__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

INLINE vec choose(mask where, vec yes, vec no) { return (vec)((where & (mask)yes) | (~where & (mask)no)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* Where |x| > limit, or x is NaN. It compares the bits, which is quick for denormals too. */
INLINE mask beyond(vec x, float limit) { return ((mask)x & INT32_MAX) > bits_of(limit); }

INLINE vec zero_within(vec x, float limit) { return (vec)((mask)x & beyond(x, limit)); }

#endif
