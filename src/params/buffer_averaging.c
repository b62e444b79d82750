#include "params/buffer_averaging.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* A difference this many times larger than the new value has lost 10 of its 24 bits. */
#define MAX_CHANGE_RATIO 1024.0F

static bool same_bits(float a, float b) {
    uint32_t bits_a, bits_b;
    memcpy(&bits_a, &a, sizeof bits_a);
    memcpy(&bits_b, &b, sizeof bits_b);
    return bits_a == bits_b;
}

static float mean(float base, float left, float right, double left_share, double right_share) {
    if (same_bits(left, right)) return left;
    if (!isfinite(base) && same_bits(left, base)) return right;
    if (!isfinite(base) && same_bits(right, base)) return left;
    float result = (float)(left * left_share + right * right_share);
    return isnan(result) ? NAN : result; /* CPUs differ in the bits of the NaNs that they make. */
}

void kl_buffer_mean(float *out, const float *base, kl_buffer_node left, kl_buffer_node right, size_t n) {
    const float *lefts = left.values ? left.values : base, *rights = right.values ? right.values : base;
    if (left.weight == 0 || right.weight == 0) { /* The slots of one node had no records. */
        memmove(out, left.weight == 0 ? rights : lefts, n * sizeof *out);
        return;
    }
    double total = left.weight + right.weight, left_share = left.weight / total,
           right_share = right.weight / total;
    for (size_t i = 0; i < n; i++) out[i] = mean(base[i], lefts[i], rights[i], left_share, right_share);
}

bool kl_buffer_to_difference(float *values, const float *base, float weight, size_t n) {
    for (size_t i = 0; i < n; i++) {
        float change = fabsf(values[i] - base[i]);
        bool precise = isfinite(change) && change / MAX_CHANGE_RATIO <= fabsf(values[i]) + 1;
        if (!precise && !same_bits(values[i], base[i])) return false;
    }
    for (size_t i = 0; i < n; i++)
        values[i] = same_bits(values[i], base[i]) ? 0 : (values[i] - base[i]) * weight;
    return true;
}
