/* Shared passes through memory against plain loops, bit for bit, in each range of size. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/parallel_ops.h"
#include "support/check.h"

enum { GUARD = 32, MOST = (17 << 20) / sizeof(float) + 2 * GUARD };

static float in[MOST], out[MOST], want[MOST];

/* In two ranges, with a gap that must stay as it is. */
static bool run(kl_thread_pool *thread_pool, kl_parallel_op_kind kind, size_t first, size_t count) {
    static kl_parallel_op bulk;
    size_t cut = first + count / 3, end = first + count;
    kl_parallel_op_add(
        &bulk, (kl_parallel_range){kind, 0.3F, out + first, in + first + 1, (cut - first) * sizeof(float)});
    kl_parallel_op_add(
        &bulk, (kl_parallel_range){kind, 0.3F, out + cut + 1, in + cut + 2, (end - cut - 1) * sizeof(float)});
    return kl_parallel_op_finish(&bulk, thread_pool);
}

static const size_t counts[] = {5, 100003, 1300001, MOST - 2 * GUARD};

static void test_each_element_is_done_once(void **state) {
    for (size_t c = 0; c < KL_COUNT(counts); c++) {
        for (kl_parallel_op_kind kind = KL_PARALLEL_OP_COPY; kind <= KL_PARALLEL_OP_SCALE_ADD; kind++) {
            size_t count = counts[c], first = 1 + 5 * kind + c;
            for (size_t i = 0; i < count + GUARD; i++)
                in[i] = (float)i, out[i] = want[i] = -(float)(i % 1000);
            for (size_t i = first; i < first + count; i++) {
                float scaled = in[i + 1] * 0.3F;
                if (i == first + count / 3) continue;
                want[i] = kind == KL_PARALLEL_OP_COPY    ? in[i + 1]
                          : kind == KL_PARALLEL_OP_SCALE ? scaled
                                                         : want[i] + scaled;
            }
            assert_true(run(*state, kind, first, count));
            assert_int_equal(memcmp((char *)out, (char *)want, (count + GUARD) * sizeof(float)), 0);
        }
    }
}

static void test_a_wild_element_is_found_anywhere_and_only_once(void **state) {
    memset(in, 0, sizeof in);
    for (size_t c = 0; c < KL_COUNT(counts); c++) {
        size_t count = counts[c], places[] = {2, 2 + count / 2, 1 + count};
        for (size_t p = 0; p < KL_COUNT(places); p++) {
            in[places[p]] = NAN;
            assert_false(run(*state, KL_PARALLEL_OP_SCALE_ADD, 1, count));
            assert_false(run(*state, KL_PARALLEL_OP_SCALE, 1, count));
            in[places[p]] = 0;
        }
        assert_true(run(*state, KL_PARALLEL_OP_SCALE, 1, count));
    }
}

static int make_thread_pool(void **state) { return !(*state = kl_thread_pool_new(3)); }

static int free_thread_pool(void **state) {
    kl_thread_pool_free(*state);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_each_element_is_done_once),
                                       cmocka_unit_test(test_a_wild_element_is_found_anywhere_and_only_once)};
    return cmocka_run_group_tests(tests, make_thread_pool, free_thread_pool);
}
