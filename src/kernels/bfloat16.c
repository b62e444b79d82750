#include "kernels/bfloat16.h"

#include "kernels/simd.h"

typedef uint32_t wide_bits __attribute__((vector_size(LANES * sizeof(uint32_t))));
typedef uint16_t narrow_bits __attribute__((vector_size(LANES * sizeof(uint16_t))));

INLINE wide_bits rounded(vec x) {
    wide_bits bits = (wide_bits)x;
    return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

INLINE void round_lanes(float *x, size_t i, size_t n) { store(x + i, (vec)rounded(load(x + i, n)), n); }

INLINE void pack_lanes(uint16_t *out, const float *x, float *residual, size_t i, size_t n) {
    vec value = residual ? load(x + i, n) + load(residual + i, n) : load(x + i, n);
    wide_bits bits = rounded(value);
    narrow_bits packed = __builtin_convertvector(bits >> 16, narrow_bits);
    if (residual) store(residual + i, value - (vec)bits, n);
    memcpy((char *)(out + i), &packed, n * sizeof *out);
}

INLINE void unpack_lanes(float *out, const uint16_t *x, size_t i, size_t n) {
    narrow_bits packed = {0};
    memcpy(&packed, (const char *)(x + i), n * sizeof *x);
    store(out + i, (vec)(__builtin_convertvector(packed, wide_bits) << 16), n);
}

void kl_bfloat_round(float *x, size_t n) { FOR_LANES(n, round_lanes, x); }

void kl_bfloat_pack(uint16_t *out, const float *x, float *residual, size_t n) {
    FOR_LANES(n, pack_lanes, out, x, residual);
}

void kl_bfloat_unpack(float *out, const uint16_t *x, size_t n) { FOR_LANES(n, unpack_lanes, out, x); }
