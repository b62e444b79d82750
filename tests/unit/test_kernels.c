/* Every set of kernels against plain loops, bit for bit, at every length and alignment. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/util.h"
#include "kernels/kernels.h"
#include "kernels/vector_ops.h"
#include "support/check.h"

enum { LONGEST = 70, ROOM = LONGEST + 16 };

static int use_portable(void **state) {
    *state = (void *)kl_kernels_portable();
    return 0;
}

static int use_native(void **state) {
    *state = (void *)(kl_kernels_avx2() ? kl_kernels_avx2() : kl_kernels_neon());
    return 0;
}

static void fill(kl_rng *rng, float *x, size_t n) {
    for (size_t i = 0; i < n; i++) x[i] = (float)ldexp(kl_rng_unit(rng) - 0.5, (int)kl_rng_below(rng, 20));
}

static void check_sums(const kl_kernels *kernels, kl_rng *rng, size_t n, size_t offset_bytes) {
    float x[ROOM], want[ROOM], x_room[2 * ROOM], out_room[2 * ROOM];
    void *x_at = (char *)x_room + offset_bytes, *out = (char *)out_room + (offset_bytes * 5 + 3) % 32;
    fill(rng, x, ROOM);
    fill(rng, want, ROOM);
    memcpy(x_at, x, sizeof x);
    memcpy(out, want, sizeof want);

    kernels->add(out, out, x_at, n);
    for (size_t i = 0; i < n; i++) want[i] += x[i];
    assert_memory_equal(out, want, sizeof want);
    assert_true(kernels->scale_add(out, x_at, 0.3F, n));
    for (size_t i = 0; i < n; i++) want[i] += x[i] * 0.3F;
    assert_memory_equal(out, want, sizeof want);
    assert_true(kernels->scale(out, x_at, -0.7F, n));
    assert_true(kernels->scale(out, out, 1.1F, n));
    for (size_t i = 0; i < n; i++) want[i] = x[i] * -0.7F * 1.1F;
    assert_memory_equal(out, want, sizeof want);

    double sums[16] = {0}, total = 0;
    for (size_t i = 0; i < n; i++) sums[i % 16] += (double)x[i] * x[i];
    for (size_t i = 0; i < 16; i++) total += sums[i];
    assert_true(kernels->sum_squares(x_at, n) == total);
}

static void test_sums_equal_plain_loops(void **state) {
    if (!*state) {
        skip();
        return;
    }
    kl_rng rng = {1};
    for (size_t n = 0; n <= LONGEST; n++)
        for (size_t offset_bytes = 0; offset_bytes < 32; offset_bytes++)
            check_sums(*state, &rng, n, offset_bytes);
}

static void test_a_wild_value_is_seen_anywhere(void **state) {
    const kl_kernels *kernels = *state;
    if (!kernels) {
        skip();
        return;
    }
    const float wild[] = {NAN, -NAN, INFINITY, -INFINITY, 3e38F, -nextafterf(KL_MAX_GRADIENT, INFINITY)};
    for (size_t n = 1; n <= 23; n++)
        for (size_t at = 0; at <= n; at++)
            for (size_t k = 0; k < KL_COUNT(wild); k++) {
                float x[24] = {KL_MAX_GRADIENT, -KL_MAX_GRADIENT, 1e-42F}, out[24];
                x[at] = wild[k];
                assert_int_equal(kernels->scale(out, x, 0, n), at == n);
                assert_int_equal(kernels->scale_add(out, x, 1, n), at == n);
            }
}

static void test_the_environment_chooses_the_portable_set(void **state) {
    (void)state;
    assert_int_equal(setenv("KILTER_ISA", "portable", 1), 0);
    assert_string_equal(kl_kernels_chosen()->isa, "portable");
    float x[] = {3, 4}, out[2];
    assert_true(kl_vector_scale(out, x, 2, 2));
    assert_true(kl_vector_scale_add(out, x, 3, 2));
    kl_vector_add(out, x, 2);
    assert_true(kl_vector_sum_squares(out, 2) == 900);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_sums_equal_plain_loops, use_portable),
        cmocka_unit_test_setup(test_sums_equal_plain_loops, use_native),
        cmocka_unit_test_setup(test_a_wild_value_is_seen_anywhere, use_portable),
        cmocka_unit_test_setup(test_a_wild_value_is_seen_anywhere, use_native),
        cmocka_unit_test(test_the_environment_chooses_the_portable_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
