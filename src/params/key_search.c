/* Each key's place is guessed by interpolation, and sought in a window around the guess; if the window
 * misses, in the whole array. The searches go in step, so that they wait for memory together. */
#include "params/key_search.h"

#include <assert.h>

#include "base/util.h"

/* Each guess leaves about the square root of the last one's error. */
enum { GUESSES = 3, WINDOW = 32 };

/* Runs a binary search for each key, over the `length` values that start at its place. */
static void bisect(const uint64_t *sorted, size_t length, const uint64_t *keys, size_t count,
                   size_t *places) {
    for (; length > 1; length -= length / 2)
        for (size_t i = 0; i < count; i++)
            places[i] += length / 2 & -(size_t)(sorted[places[i] + length / 2] <= keys[i]);
}

static void guess(const uint64_t *sorted, size_t length, const uint64_t *keys, size_t count, size_t *places) {
    /* The values are halved, so that their differences fit in a signed number. */
    uint64_t range = (sorted[length - 1] - sorted[0]) / 2 + 1;
    double slope = (double)length / (double)range;
    for (int round = 0; round < GUESSES; round++) {
        for (size_t i = 0; i < count; i++) {
            int64_t short_by = (int64_t)(keys[i] / 2) - (int64_t)(sorted[places[i]] / 2);
            double place = (double)(int64_t)places[i] + (double)short_by * slope;
            places[i] = (size_t)(int64_t)KL_MIN(KL_MAX(place, 0), (double)(length - 1));
            __builtin_prefetch(sorted + places[i]);
        }
    }
}

void kl_search(const uint64_t *sorted, size_t length, const uint64_t *keys, size_t count, size_t *places) {
    assert(count <= KL_SEARCHES);
    for (size_t i = 0; i < count; i++) places[i] = 0;
    if (length <= WINDOW) {
        bisect(sorted, length, keys, count, places);
        return;
    }
    guess(sorted, length, keys, count, places);
    for (size_t i = 0; i < count; i++)
        places[i] = KL_MIN(KL_MAX(places[i], WINDOW / 2) - WINDOW / 2, length - WINDOW);
    bisect(sorted, WINDOW, keys, count, places);

    uint64_t missed[KL_SEARCHES];
    size_t origins[KL_SEARCHES], found[KL_SEARCHES], n = 0;
    for (size_t i = 0; i < count; i++) {
        size_t at = places[i];
        if ((sorted[at] <= keys[i] || !at) && (at + 1 == length || sorted[at + 1] > keys[i])) continue;
        missed[n] = keys[i];
        found[n] = 0;
        origins[n++] = i;
    }
    if (n) bisect(sorted, length, missed, n, found);
    for (size_t k = 0; k < n; k++) places[origins[k]] = found[k];
}
