/* The threads that share out a list of items. */
#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "base/util.h"
#include "support/check.h"

enum { ITEMS = 50, LARGE_BYTES = 1 << 30, PATIENCE_MS = 60000 };

typedef struct {
    atomic_uint done[ITEMS];
    atomic_uint threads; /* Each thread that took part sets its bit. */
    unsigned awaited;
    int rounding;
} observed;

static void note(void *context, uint32_t item, uint32_t thread_index) {
    observed *t = context;
    t->done[item] += fegetround() == t->rounding;
    t->threads |= 1U << thread_index;
    for (uint64_t end_ms = kl_now_ms() + PATIENCE_MS;
         (t->threads & t->awaited) != t->awaited && kl_now_ms() < end_ms;)
        kl_sleep_ms(1);
}

static void test_each_item_is_done_once_and_rounds_as_the_caller_does(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t threads;
        uint64_t bytes;
        unsigned taking_part;
    } cases[] = {
        {"one thread", 1, LARGE_BYTES, 0x1},
        {"little work", 4, 1000, 0x1},
        {"three threads", 3, LARGE_BYTES, 0x7},
        {"more than there may be", 100, LARGE_BYTES, (1U << KL_MAX_THREADS) - 1},
    };
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        kl_thread_pool *thread_pool = kl_thread_pool_new(cases[c].threads);
        for (int round = 0; round < 200; round++) {
            observed t = {.awaited = round < 2 ? cases[c].taking_part : 0,
                          .rounding = round % 2 ? FE_TONEAREST : FE_UPWARD};
            fesetround(t.rounding);
            kl_thread_pool_for(thread_pool, ITEMS, cases[c].bytes, note, &t);
            for (size_t i = 0; i < ITEMS; i++)
                if (t.done[i] != 1) fail_msg("%s: item %zu was done %u times", cases[c].name, i, t.done[i]);
            if (t.threads & ~cases[c].taking_part || t.awaited & ~t.threads)
                fail_msg("%s: threads %x took part", cases[c].name, t.threads);
        }
        kl_thread_pool_free(thread_pool);
    }
}

typedef struct {
    atomic_uint done[ITEMS];
    uint64_t failing; /* An item fails if its bit is set. */
} failures;

static kl_code fail_some(void *context, uint32_t item, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    failures *f = context;
    f->done[item]++;
    return f->failing >> item & 1 ? kl_fail(err, KL_EDATA, 0, "%u", item) : KL_OK;
}

static void test_the_lowest_failing_item_gives_the_error(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t failing;
        int lowest; /* ITEMS if none fails */
    } cases[] = {
        {"none fails", 0, ITEMS},
        {"all fail", UINT64_MAX, 0},
        {"the last fails", 1ULL << (ITEMS - 1), ITEMS - 1},
        {"one fails near each end", 1ULL << 7 | 1ULL << (ITEMS - 2), 7},
    };
    for (uint32_t threads = 1; threads <= 4; threads++) {
        kl_thread_pool *pool = kl_thread_pool_new(threads);
        for (size_t round = 0; round < 400; round++) {
            size_t c = round % KL_COUNT(cases);
            failures f = {.failing = cases[c].failing};
            kl_error err;
            kl_code rc = kl_thread_pool_try(pool, ITEMS, LARGE_BYTES, fail_some, &f, &err);
            assert_int_equal(rc, cases[c].failing ? KL_EDATA : KL_OK);
            if (rc) assert_int_equal(strtol(err.text, NULL, 10), cases[c].lowest);
            for (int i = 0; i < ITEMS; i++)
                if (i <= cases[c].lowest ? f.done[i] != 1 : f.done[i] > (threads > 1))
                    fail_msg("%s: %u threads ran item %d %u times", cases[c].name, threads, i, f.done[i]);
        }
        kl_thread_pool_free(pool);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_item_is_done_once_and_rounds_as_the_caller_does),
        cmocka_unit_test(test_the_lowest_failing_item_gives_the_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
