/* simd.h: a vector of floats. The includer may first define LANES, and the other LANES_ macros for an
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

/* These touch only the first n floats, for any n from 1 to LANES. */
INLINE vec load_first(const float *from, size_t n) {
    if (n == LANES) return load(from, LANES);
#ifdef LANES_LOAD_FIRST
    return LANES_LOAD_FIRST(from, n);
#else
    return (vec){from[0], n > 1 ? from[1] : 0, n > 2 ? from[2] : 0};
#endif
}

INLINE void store_first(float *to, vec x, size_t n) {
    if (n == LANES) {
        store(to, x, LANES);
        return;
    }
#ifdef LANES_STORE_FIRST
    LANES_STORE_FIRST(to, x, n);
#else
    to[0] = x[0];
    if (n > 1) to[1] = x[1];
    if (n > 2) to[2] = x[2];
#endif
}

/* A quad is four neighbouring lanes. load_quads reads each `stride` floats after the one before. The zips
 * interleave the low or the high halves of each quad. */
#if LANES > 4
INLINE vec load_quads(const float *from, size_t stride) { return LANES_LOAD_QUADS(from, stride); }
INLINE vec zip_low(vec a, vec b) { return LANES_ZIP_LOW(a, b); }
INLINE vec zip_high(vec a, vec b) { return LANES_ZIP_HIGH(a, b); }
#else
INLINE vec load_quads(const float *from, size_t stride) {
    (void)stride;
    return load(from, LANES);
}
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }
#endif

/* Subtracting 0 changes no number, where adding it would change -0. */
INLINE vec broadcast(float x) { return x - (vec){0}; }

/* Returns a * b + c, rounded once. */
INLINE vec fused(vec a, vec b, vec c) {
#ifdef LANES_FUSED
    return LANES_FUSED(a, b, c);
#else
#ifndef __FP_FAST_FMAF
    /* Without the instruction, fmaf is very slow. The product is exact in a double, and rounding the sum
     * twice can go wrong only if the double is halfway between two floats, or the float is denormal. */
    typedef double doubles __attribute__((vector_size(LANES * sizeof(double))));
    typedef int64_t double_bits __attribute__((vector_size(LANES * sizeof(double))));
    doubles sum = __builtin_convertvector(a, doubles) * __builtin_convertvector(b, doubles) +
                  __builtin_convertvector(c, doubles);
    vec rounded = __builtin_convertvector(sum, vec);
    mask dropped = __builtin_convertvector((double_bits)sum, mask) & 0x1fffffff;
    mask size = (mask)rounded & INT32_MAX;
    mask doubtful = (dropped == 0x10000000) | ((size > 0) & (size <= 0x800000));
    uint64_t halves[2];
    memcpy(halves, &doubtful, sizeof halves);
    if (__builtin_expect(!(halves[0] | halves[1]), 1)) return rounded;
#endif
    return (vec){__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                 __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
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
