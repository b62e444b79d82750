/* Prints the kernels that were chosen, then a digest of what their arithmetic makes of awkward
 * numbers: a line for each optimizer, one for the sums and one for the products. It needs only libc, so that
 * it builds for any CPU. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/util.h"
#include "kernels/matmul.h"
#include "kernels/vector_ops.h"
#include "params/optimizer_step.h"
#include "support/optimizers.h"

enum { LONGEST = 40, OFFSETS = 8, ROOM = 4 * LONGEST + OFFSETS, STEPS = 5 };

/* Zeros, denormals and numbers of most sizes. */
static void draw(kl_rng *rng, float *x) {
    for (size_t i = 0; i < ROOM; i++) {
        int exponent = kl_rng_below(rng, 2) ? 0 : (int)kl_rng_below(rng, 200) - 160;
        x[i] = ldexpf((float)(2 * kl_rng_unit(rng) - 1), exponent);
    }
}

static void absorb(uint64_t *digest, const float *x) {
    for (size_t i = 0; i < ROOM; i++) {
        uint32_t bits;
        if (!isfinite(x[i])) abort(); /* it would hide a difference */
        memcpy(&bits, &x[i], sizeof bits);
        *digest = kl_derive(*digest, bits);
    }
}

static void update(const kl_optimizer *optimizer, size_t n, size_t offset, uint64_t *digest) {
    kl_rng rng = {n * OFFSETS + offset};
    float values[ROOM], gradient[ROOM];
    draw(&rng, values);
    kl_update_reset(optimizer, values + offset, n);
    for (uint64_t count = 1; count <= STEPS; count++) {
        draw(&rng, gradient);
        kl_update_apply(optimizer, count, 0.9F, values + offset, gradient + offset * 3 % OFFSETS, n);
        absorb(digest, values);
    }
}

static void sum(size_t n, uint64_t *digest) {
    kl_rng rng = {n};
    float x[ROOM], y[ROOM];
    draw(&rng, x);
    draw(&rng, y);
    kl_vector_add(x, y + 1, n);
    bool is_finite = kl_vector_scale_add(x + 1, y, 0.3F, n) && kl_vector_scale(y, x, -0.7F, n);
    absorb(digest, x);
    absorb(digest, y);
    uint64_t bits;
    memcpy(&bits, &(double){kl_vector_sum_squares(x, n)}, sizeof bits);
    *digest = kl_derive(*digest + is_finite, bits);
}

/* The sizes cross the edges of vectors, tiles and panels, and the layouts are the three that a layer uses. */
static uint64_t multiply(void) {
    enum { SIDE = 140 };
    static const size_t sizes[] = {1, 2, 3, 4, 13, 37, 131};
    static float a[SIDE * ROOM], b[SIDE * ROOM], c[SIDE * ROOM];
    const size_t count = KL_COUNT(sizes);
    kl_rng rng = {1};
    uint64_t digest = 0;
    for (size_t i = 0; i < SIDE; i++) draw(&rng, a + i * ROOM), draw(&rng, b + i * ROOM);
    for (size_t shape = 0; shape < 3 * count * count * count; shape++) {
        size_t m = sizes[shape % count], n = sizes[shape / count % count],
               k = sizes[shape / count / count % count];
        size_t layout = shape / count / count / count;
        kl_matrix left = layout == 1 ? (kl_matrix){a, 1, m} : (kl_matrix){a, k, 1};
        kl_matrix right = layout == 0 ? (kl_matrix){b, 1, k} : (kl_matrix){b, n, 1};
        kl_matmul(&(kl_product){m, n, k, left, right, c, n, layout == 0}, NULL);
        for (size_t i = 0; i < m * n; i += ROOM) absorb(&digest, c + i);
    }
    return digest;
}

int main(void) {
    puts(kl_kernels_chosen()->isa);
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        uint64_t digest = 0;
        for (size_t n = 0; n <= LONGEST; n++)
            for (size_t offset = 0; offset < OFFSETS; offset++)
                update(&cases[c].optimizer, n, offset, &digest);
        printf("%016" PRIx64 " %s\n", digest, cases[c].name);
    }
    uint64_t digest = 0;
    for (size_t n = 0; n < ROOM; n++) sum(n, &digest);
    printf("%016" PRIx64 " sums\n", digest);
    printf("%016" PRIx64 " products\n", multiply());
    return 0;
}
