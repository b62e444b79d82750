/* Sorting and searching against the C library, on keys that spread evenly and on ones that do not. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "params/key_search.h"
#include "params/key_sort.h"
#include "support/check.h"

enum { MOST = 5000, SPREADS = 5, SEEDS = 200 };

static uint64_t draw(kl_rng *rng, uint64_t spread) {
    uint64_t bits = kl_rng_next(rng);
    switch (spread) {
    case 0: return bits;
    case 1: return bits % 3000;                   /* with repeats */
    case 2: return bits >> kl_rng_below(rng, 64); /* crowded towards 0 */
    case 3: return bits % 100 - 50;               /* at both ends */
    default: return bits % 7 << 60 | bits >> 50;  /* in clumps */
    }
}

static int by_value(const void *a, const void *b) {
    return KL_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static size_t fill(kl_rng *rng, uint64_t spread, uint64_t *values, uint64_t *sorted) {
    size_t count = kl_rng_below(rng, kl_rng_below(rng, 2) ? MOST : 40);
    for (size_t i = 0; i < count; i++) values[i] = sorted[i] = draw(rng, spread);
    qsort(sorted, count, sizeof *sorted, by_value);
    return count;
}

static void test_sorting_equals_qsort(void **state) {
    (void)state;
    static uint64_t values[MOST], sorted[MOST];
    kl_sorter sorter = {0};
    kl_error err;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        size_t count = fill(&(kl_rng){seed}, seed % SPREADS, values, sorted);
        bool taken[MOST] = {0};
        assert_ok(kl_sort(&sorter, values, count, &err));
        assert_int_equal(sorter.places.count, count);
        for (size_t i = 0; i < count; i++) {
            uint64_t place = sorter.places.at[i];
            assert_true(place < count && !taken[place] && values[place] == sorted[i]);
            taken[place] = true;
        }
    }
    kl_sorter_free(&sorter);
}

static void test_searching_equals_a_scan(void **state) {
    (void)state;
    static uint64_t values[MOST], sorted[MOST];
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        kl_rng rng = {seed};
        size_t length = fill(&rng, seed % SPREADS, values, sorted), places[KL_SEARCHES];
        uint64_t keys[KL_SEARCHES] = {0, UINT64_MAX};
        for (size_t i = 2; i < KL_SEARCHES; i++) keys[i] = i % 2 ? values[i] : draw(&rng, seed % SPREADS);
        kl_search(sorted, length, keys, KL_SEARCHES, places);
        for (size_t i = 0; i < KL_SEARCHES; i++) {
            size_t want = 0;
            while (want + 1 < length && sorted[want + 1] <= keys[i]) want++;
            assert_int_equal(places[i], want);
        }
        kl_search(values, length, keys, KL_SEARCHES, places); /* as in a damaged file */
        for (size_t i = 0; i < KL_SEARCHES; i++) assert_true(places[i] < KL_MAX(length, 1));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sorting_equals_qsort),
        cmocka_unit_test(test_searching_equals_a_scan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
