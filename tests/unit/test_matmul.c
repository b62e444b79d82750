/* The product of matrices against one chain of fmaf for each element, bit for bit. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/util.h"
#include "kernels/matmul.h"
#include "support/check.h"

/* It is exactly as long as asked, so that a sanitizer sees a step beyond it. */
static float *draw(kl_rng *rng, size_t count) {
    float *x = malloc(KL_MAX(count, 1) * sizeof *x);
    assert_non_null(x);
    for (size_t i = 0; i < count; i++) x[i] = (float)(kl_rng_unit(rng) - 0.5);
    return x;
}

static void multiply_plainly(const kl_product *p, float *c) {
    for (size_t i = 0; i < p->m; i++)
        for (size_t j = 0; j < p->n; j++) {
            float sum = p->accumulates ? c[i * p->c_stride + j] : 0;
            for (size_t k = 0; k < p->k; k++)
                sum = fmaf(p->a.at[i * p->a.row_stride + k * p->a.column_stride],
                           p->b.at[k * p->b.row_stride + j * p->b.column_stride], sum);
            c[i * p->c_stride + j] = sum;
        }
}

/* Checks every set of kernels that this CPU has, and then kl_matmul. */
static void check(kl_product p, kl_thread_pool *thread_pool) {
    const kl_kernels *sets[] = {kl_kernels_avx512(), kl_kernels_avx2(), kl_kernels_neon(),
                                kl_kernels_portable()};
    size_t size = p.m * p.c_stride * sizeof(float);
    float *before = p.c, *want = malloc(size);
    p.c = malloc(size);
    assert_true(want && p.c);
    multiply_plainly(&p, memcpy(want, before, size));
    for (size_t i = 0; i < KL_COUNT(sets); i++) {
        if (!sets[i]) continue;
        memcpy(p.c, before, size);
        sets[i]->multiply(&p);
        if (memcmp(p.c, want, size) != 0)
            fail_msg("%s differs at %zu x %zu x %zu", sets[i]->isa, p.m, p.n, p.k);
    }
    memcpy(p.c, before, size);
    kl_matmul(&p, thread_pool);
    assert_memory_equal(p.c, want, size);
    free(p.c);
    free(want);
}

/* The bits of `variant` transpose a, transpose b, accumulate, and leave gaps between the rows of c. */
static void check_shape(size_t m, size_t n, size_t k, unsigned variant, kl_thread_pool *thread_pool) {
    kl_rng rng = {m * n + k};
    size_t c_stride = variant & 8 ? n + 3 : n;
    float *a = draw(&rng, m * k), *b = draw(&rng, k * n), *c = draw(&rng, m * c_stride);
    kl_matrix left = variant & 1 ? (kl_matrix){a, 1, m} : (kl_matrix){a, k, 1};
    kl_matrix right = variant & 2 ? (kl_matrix){b, 1, k} : (kl_matrix){b, n, 1};
    check((kl_product){m, n, k, left, right, c, c_stride, variant & 4}, thread_pool);
    free(a);
    free(b);
    free(c);
}

static void test_every_edge_of_a_tile_and_a_panel(void **state) {
    (void)state;
    const size_t heights[] = {1, 2, 3, 4, 5, 6, 11, 27}, widths[] = {1, 2, 7, 8, 16, 17, 35, 48, 64, 99},
                 depths[] = {0, 1, 4, 7, 128, 131};
    for (size_t i = 0; i < KL_COUNT(heights); i++)
        for (size_t j = 0; j < KL_COUNT(widths); j++)
            for (size_t k = 0; k < KL_COUNT(depths); k++)
                for (unsigned variant = 0; variant < 8; variant++)
                    check_shape(heights[i], widths[j], depths[k], variant + (i + j + k) % 2 * 8, NULL);
}

static void test_threads_change_no_bit(void **state) {
    (void)state;
    kl_thread_pool *thread_pool = kl_thread_pool_new(3);
    for (unsigned variant = 4; variant < 8; variant++) check_shape(391, 67, 387, variant, thread_pool);
    kl_thread_pool_free(thread_pool);
}

/* In the first three, a * b + c is so near halfway between two floats that a double rounds it to halfway. */
static void test_each_step_is_rounded_once(void **state) {
    (void)state;
    float cases[][3] = {{0x1.000002p-12F, 0x1.fffffcp-13F, 0x1.000002p0F},
                        {-0x1.000002p-12F, 0x1.fffffcp-13F, 0x1.000002p0F},
                        {0x1.000002p-75F, 0x1.fffffcp-76F, 0x1.000004p-127F},
                        {-0.0F, 1, -0.0F},
                        {3e38F, 2, -3e38F},
                        {3e38F, 2, 0}};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        float *x = cases[i];
        assert_true(i >= 3 || (float)((double)x[0] * x[1] + x[2]) != fmaf(x[0], x[1], x[2]));
        check((kl_product){1, 1, 1, {x, 1, 1}, {x + 1, 1, 1}, x + 2, 1, true}, NULL);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_edge_of_a_tile_and_a_panel),
        cmocka_unit_test(test_threads_change_no_bit),
        cmocka_unit_test(test_each_step_is_rounded_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
