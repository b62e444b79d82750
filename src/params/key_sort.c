/* Two counting passes order the values by their leading bits, and insertion settles the few ties. An item is
 * those bits above the value's index, so that the passes move 8 bytes and read no value. */
#include "params/key_sort.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* The passes sort by this many bits more than log2(count). Each bit halves the ties. */
    SPARE_BITS = 4,
    MOST_DIGIT_BITS = 16,
    CROWDED = 24, /* With more ties than this, qsort is quicker than insertion. */
};

static int bits_in(uint64_t x) { return 64 - __builtin_clzll(x | 1); }

static void accumulate(size_t *counts, size_t n) {
    for (size_t i = 0, start = 0; i < n; i++) {
        size_t count = counts[i];
        counts[i] = start;
        start += count;
    }
}

static int by_value(const void *a, const void *b, void *values) {
    return KL_COMPARE(((const uint64_t *)values)[*(const uint64_t *)a],
                      ((const uint64_t *)values)[*(const uint64_t *)b]);
}

static void settle_ties(uint64_t *places, size_t count, const uint64_t *values) {
    if (count > CROWDED) {
        size_t equal = 1; /* A crowd is often one repeated value, which needs no sorting. */
        while (equal < count && values[places[equal]] == values[*places]) equal++;
        if (equal < count) qsort_r(places, count, sizeof *places, by_value, (void *)values);
        return;
    }
    for (size_t i = 1; i < count; i++)
        for (size_t at = i; at && values[places[at - 1]] > values[places[at]]; at--)
            KL_SWAP(places[at - 1], places[at]);
}

/* Strips the sorted items down to their indices, and orders those whose leading bits were equal. */
static void finish(uint64_t *items, size_t count, int index_bits, const uint64_t *values) {
    uint64_t index_mask = ((uint64_t)1 << index_bits) - 1;
    for (size_t first = 0, end; first < count; first = end) {
        uint64_t item = items[first];
        items[first] &= index_mask;
        for (end = first + 1; end < count && (items[end] ^ item) <= index_mask; end++)
            items[end] &= index_mask;
        if (end > first + 1) settle_ties(items + first, end - first, values);
    }
}

kl_code kl_sort(kl_sorter *sorter, const uint64_t *values, size_t count, kl_error *err) {
    int index_bits = bits_in(count), digit_bits = (index_bits + SPARE_BITS + 1) / 2;
    digit_bits = KL_MIN(digit_bits, KL_MIN(MOST_DIGIT_BITS, (64 - index_bits) / 2));
    size_t digits = (size_t)1 << digit_bits;
    if (!kl_list_reserve(&sorter->places, count) || !kl_list_reserve(&sorter->spare, count) ||
        !kl_list_reserve(&sorter->starts, 2 * digits))
        return kl_fail_memory(err);
    uint64_t *items = sorter->places.at, *spare = sorter->spare.at, least = UINT64_MAX, most = 0;
    size_t *lows = sorter->starts.at, *highs = lows + digits;
    for (size_t i = 0; i < count; i++) least = KL_MIN(least, values[i]), most = KL_MAX(most, values[i]);
    int dropped_bits = KL_MAX(bits_in(most - least) - 2 * digit_bits, 0);

    memset(lows, 0, 2 * digits * sizeof *lows);
    for (size_t i = 0; i < count; i++) {
        uint64_t lead = (values[i] - least) >> dropped_bits;
        lows[lead & (digits - 1)]++;
        highs[lead >> digit_bits]++;
    }
    accumulate(lows, digits);
    accumulate(highs, digits);
    for (size_t i = 0; i < count; i++) {
        uint64_t lead = (values[i] - least) >> dropped_bits;
        spare[lows[lead & (digits - 1)]++] = lead << index_bits | i;
    }
    for (size_t i = 0; i < count; i++) items[highs[spare[i] >> (index_bits + digit_bits)]++] = spare[i];
    finish(items, count, index_bits, values);
    sorter->places.count = count;
    return KL_OK;
}

void kl_sorter_free(kl_sorter *sorter) {
    free(sorter->places.at);
    free(sorter->spare.at);
    free(sorter->starts.at);
    *sorter = (kl_sorter){0};
}
