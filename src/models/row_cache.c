#include "models/row_cache.h"

#include <stdlib.h>

#include "base/error.h"
#include "params/row_ops.h"

enum { CACHE_BYTES = 4 << 20, KEY_FLOATS = sizeof(uint64_t) / sizeof(float) };
enum { PART_KEYS = 4096, KEYS_AHEAD = 48 };

INLINE float *slot_of(const kl_row_cache *cache, uint64_t key, size_t width) {
    return (float *)cache->slots.data + (key & (cache->slot_count - 1)) * (KEY_FLOATS + width);
}

static kl_code allocate(kl_row_cache *cache, size_t width, kl_error *err) {
    size_t slot_bytes = (KEY_FLOATS + width) * sizeof(float);
    for (cache->slot_count = 2; 2 * cache->slot_count * slot_bytes <= CACHE_BYTES;) cache->slot_count *= 2;
    /* The whole of CACHE_BYTES is taken, since only whole huge pages spare the lookups their TLB misses. */
    size_t size_bytes = KL_MAX(CACHE_BYTES, cache->slot_count * slot_bytes);
    if (kl_region_reserve(&cache->slots, size_bytes, &cache->budget, err)) return err->code;
    /* An empty slot holds a key that belongs in another: 0, or in the first slot 1. */
    memcpy(cache->slots.data, &(uint64_t){1}, sizeof(uint64_t));
    return KL_OK;
}

/* There are at most PART_KEYS keys. */
INLINE kl_code look_up(kl_row_cache *cache, const kl_model *model, const char *table, uint32_t width,
                       const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    const kl_row_cache unchanging = *cache; /* Its fields can stay in registers. */
    uint16_t missed[PART_KEYS];
    uint64_t missed_keys[PART_KEYS];
    size_t misses = 0;
    /* Hits and misses come in no pattern, so the loop has no branch on them. */
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(slot_of(&unchanging, keys[KL_MIN(i + KEYS_AHEAD, count - 1)], width));
        const float *slot = slot_of(&unchanging, keys[i], width);
        uint64_t held;
        memcpy(&held, slot, sizeof held);
        missed[misses] = (uint16_t)i;
        misses += held != keys[i];
        kl_row_copy(rows + i * width, slot + KEY_FLOATS, width);
    }
    if (!misses) return KL_OK;
    for (size_t m = 0; m < misses; m++) missed_keys[m] = keys[missed[m]];
    if (!kl_list_reserve(&cache->missed_rows, misses * width)) return kl_fail_memory(err);
    if (kl_model_lookup(model, table, width, missed_keys, misses, cache->missed_rows.at, err))
        return err->code;
    for (size_t m = 0; m < misses; m++) {
        float *slot = slot_of(cache, missed_keys[m], width);
        memcpy(slot, &missed_keys[m], sizeof *missed_keys);
        kl_row_copy(slot + KEY_FLOATS, cache->missed_rows.at + m * width, width);
        kl_row_copy(rows + (size_t)missed[m] * width, cache->missed_rows.at + m * width, width);
    }
    return KL_OK;
}

kl_code kl_row_cache_lookup(kl_row_cache *cache, const kl_model *model, const char *table, uint32_t width,
                            const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    kl_code rc = cache->slots.data ? KL_OK : allocate(cache, width, err);
    for (size_t at = 0; !rc && at < count; at += PART_KEYS) {
        size_t part = KL_MIN(count - at, PART_KEYS);
        /* A linear model's rows are one number, and a constant width makes their copies one move each. */
        rc = width == 1 ? look_up(cache, model, table, 1, keys + at, part, rows + at, err)
                        : look_up(cache, model, table, width, keys + at, part, rows + at * width, err);
    }
    return rc;
}

void kl_row_cache_free(kl_row_cache *cache) {
    kl_region_free(&cache->slots, &cache->budget);
    free(cache->missed_rows.at);
}
