/* distinct_keys.c: removes the repeats from a list of keys, and sorts the rest. sparse_rows.h declares it. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "params/sparse_rows.h"

#define MOST_KEYS ((size_t)1 << 31)

typedef struct {
    /* The key of each id, [capacity + 1]. Ids count from 1, in order of first appearance. */
    uint64_t *by_id;
    uint32_t *places; /* At first the hash table of ids, and then each id's rank, [2 * capacity]. */
    uint64_t size;
    uint32_t found;
} workspace;

void kl_distinct_free(kl_distinct *distinct) {
    free(distinct->keys);
    free(distinct->position);
    free(distinct->scratch);
    kl_sorter_free(&distinct->sorter);
    *distinct = (kl_distinct){0};
}

static kl_code reserve(kl_distinct *distinct, size_t count, kl_error *err) {
    if (count <= distinct->capacity) return KL_OK;
    size_t capacity = count + count / 4;
    kl_distinct_free(distinct);
    distinct->keys = reallocarray(NULL, capacity, sizeof *distinct->keys);
    distinct->position = reallocarray(NULL, capacity, sizeof *distinct->position);
    distinct->scratch = reallocarray(NULL, capacity + 1, sizeof(uint64_t) + 2 * sizeof(uint32_t));
    if (!distinct->keys || !distinct->position || !distinct->scratch) return kl_fail_memory(err);
    distinct->capacity = capacity;
    return KL_OK;
}

/* Gives each of up to 64 keys its id. Most are known and in their first place: one pass finds those, with no
 * branch and no change to the table, so that its loads overlap. The id 0 stands for a free place. */
static void number_some(workspace *w, const uint64_t *keys, size_t count, uint32_t *ids) {
    uint64_t *by_id = w->by_id, size = w->size, others = 0;
    uint32_t *places = w->places, homes[64], found = w->found;
    for (size_t i = 0; i < count; i++) {
        homes[i] = (uint32_t)((kl_mix(keys[i]) & UINT32_MAX) * size >> 32);
        __builtin_prefetch(&places[homes[i]]);
    }
    for (size_t i = count; i--;) {
        uint32_t id = ids[i] = places[homes[i]];
        others = 2 * others + ((by_id[id] != keys[i]) | !id);
    }
    for (; others; others &= others - 1) {
        size_t i = (size_t)__builtin_ctzll(others), at = homes[i];
        while (places[at] && by_id[places[at]] != keys[i]) at = at + 1 == size ? 0 : at + 1;
        if (!places[at]) by_id[places[at] = ++found] = keys[i];
        ids[i] = places[at];
    }
    w->found = found;
}

/* Gives each key its id, and returns how many there are. */
static uint32_t number(workspace w, const uint64_t *keys, size_t count, uint32_t *ids) {
    w.size = 2 * count;
    w.by_id[0] = 0;
    memset(w.places, 0, w.size * sizeof *w.places);
    for (size_t at = 0; at < count; at += 64) number_some(&w, keys + at, KL_MIN(count - at, 64), ids + at);
    return w.found;
}

kl_code kl_distinct_find(kl_distinct *distinct, const uint64_t *keys, size_t count, kl_error *err) {
    distinct->count = distinct->given = 0;
    if (count > MOST_KEYS)
        return kl_fail(err, KL_EINVAL, 0, "%zu keys at once are more than the limit of %zu", count,
                       MOST_KEYS);
    if (!count) return KL_OK;
    if (reserve(distinct, count, err)) return err->code;
    workspace w = {.by_id = distinct->scratch};
    w.places = (uint32_t *)(w.by_id + distinct->capacity + 1);

    uint32_t found = number(w, keys, count, distinct->position), *position = distinct->position;
    uint64_t *sorted = distinct->keys;
    for (uint32_t i = 0; i < found; i++) sorted[i] = kl_mix(w.by_id[i + 1]);
    if (kl_sort(&distinct->sorter, sorted, found, err)) return err->code;
    const uint64_t *order = distinct->sorter.places.at;
    for (uint32_t rank = 0; rank < found; rank++) {
        sorted[rank] = w.by_id[order[rank] + 1];
        w.places[order[rank] + 1] = rank;
    }
    for (size_t i = 0; i < count; i++) position[i] = w.places[position[i]];
    distinct->count = found;
    distinct->given = count;
    return KL_OK;
}

bool kl_distinct_is_of(const kl_distinct *distinct, const uint64_t *keys, size_t count) {
    if (count != distinct->given) return false;
    for (size_t i = 0; i < count; i++)
        if (distinct->keys[distinct->position[i]] != keys[i]) return false;
    return true;
}
