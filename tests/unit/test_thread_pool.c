/* The threads that share out a list of items. */
#include <fenv.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "base/util.h"
#include "support/check.h"

enum { ITEMS = 50, LARGE_BYTES = 1 << 30, PATIENCE_MS = 60000 };

typedef struct {
    atomic_uint done[ITEMS], thread_pool; /* a bit for each that took part */
    unsigned awaited;
    int rounding;
} column_stats;

static void note(void *context, uint32_t item, uint32_t thread_index) {
    column_stats *t = context;
    t->done[item] += fegetround() == t->rounding;
    t->thread_pool |= 1U << thread_index;
    for (uint64_t end_ms = kl_now_ms() + PATIENCE_MS;
         (t->thread_pool & t->awaited) != t->awaited && kl_now_ms() < end_ms;)
        kl_sleep_ms(1);
}

static void test_each_item_is_done_once_and_rounds_as_the_owner_does(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t thread_pool;
        uint64_t bytes;
        unsigned taking_part;
    } cases[] = {
        {"one hand", 1, LARGE_BYTES, 0x1},
        {"little work", 4, 1000, 0x1},
        {"three hands", 3, LARGE_BYTES, 0x7},
        {"more than there may be", 100, LARGE_BYTES, (1U << KL_MAX_THREADS) - 1},
    };
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        kl_thread_pool *thread_pool = kl_thread_pool_new(cases[c].thread_pool);
        for (int round = 0; round < 200; round++) {
            column_stats t = {.awaited = round < 2 ? cases[c].taking_part : 0,
                              .rounding = round % 2 ? FE_TONEAREST : FE_UPWARD};
            fesetround(t.rounding);
            kl_thread_pool_for(thread_pool, ITEMS, cases[c].bytes, note, &t);
            for (size_t i = 0; i < ITEMS; i++)
                if (t.done[i] != 1) fail_msg("%s: item %zu was done %u times", cases[c].name, i, t.done[i]);
            if (t.thread_pool & ~cases[c].taking_part || t.awaited & ~t.thread_pool)
                fail_msg("%s: hands %x took part", cases[c].name, t.thread_pool);
        }
        kl_thread_pool_free(thread_pool);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_item_is_done_once_and_rounds_as_the_owner_does)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
