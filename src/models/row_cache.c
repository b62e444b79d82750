#include "models/row_cache.h"

#include <stdlib.h>

#include "base/error.h"
#include "params/row_ops.h"

enum { CACHE_BYTES = 4 << 20 };

static bool allocate(kl_row_cache *cache, size_t width) {
    size_t slots = 2;
    while (2 * slots * (sizeof *cache->keys + width * sizeof *cache->rows) <= CACHE_BYTES) slots *= 2;
    cache->keys = malloc(slots * (sizeof *cache->keys + width * sizeof *cache->rows));
    if (!cache->keys) return false;
    cache->slots = slots;
    cache->rows = memset(cache->keys + slots, 0, slots * width * sizeof *cache->rows);
    /* An empty slot holds a key that belongs in another. */
    for (size_t slot = 0; slot < slots; slot++) cache->keys[slot] = slot + 1;
    return true;
}

INLINE kl_code look_up(kl_row_cache *cache, const kl_model *model, const char *table, uint32_t width,
                       const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    if ((!cache->keys && !allocate(cache, width)) || !kl_list_reserve(&cache->missed, count) ||
        !kl_list_reserve(&cache->missed_keys, count))
        return kl_fail_memory(err);
    size_t misses = 0, last_slot = cache->slots - 1, *missed = cache->missed.at;
    uint64_t *missed_keys = cache->missed_keys.at;
    /* Hits and misses come in no pattern, so the loop has no branch on them. */
    for (size_t i = 0; i < count; i++) {
        size_t slot = keys[i] & last_slot;
        kl_row_copy(rows + i * width, cache->rows + slot * width, width);
        missed[misses] = i;
        missed_keys[misses] = keys[i];
        misses += cache->keys[slot] != keys[i];
    }
    if (!kl_list_reserve(&cache->missed_rows, misses * width)) return kl_fail_memory(err);
    if (kl_model_lookup(model, table, width, missed_keys, misses, cache->missed_rows.at, err))
        return err->code;
    for (size_t m = 0; m < misses; m++) {
        size_t slot = missed_keys[m] & last_slot;
        kl_row_copy(rows + missed[m] * width, cache->missed_rows.at + m * width, width);
        kl_row_copy(cache->rows + slot * width, cache->missed_rows.at + m * width, width);
        cache->keys[slot] = missed_keys[m];
    }
    return KL_OK;
}

/* A linear model's rows are one number, and a constant width makes their copies one move each. */
kl_code kl_row_cache_lookup(kl_row_cache *cache, const kl_model *model, const char *table, uint32_t width,
                            const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    return width == 1 ? look_up(cache, model, table, 1, keys, count, rows, err)
                      : look_up(cache, model, table, width, keys, count, rows, err);
}

void kl_row_cache_free(kl_row_cache *cache) {
    free(cache->keys);
    free(cache->missed.at);
    free(cache->missed_keys.at);
    free(cache->missed_rows.at);
}
