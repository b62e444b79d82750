#include "params/hash_map.h"

#include <assert.h>
#include <stdbool.h>

#include "base/hash.h"
#include "base/util.h"

enum {
    MOST_SLOTS = 1 << 30,
    NARROW_BYTES = 16,
    GROUP_BITS = 3,
    FIRST_ENTRIES = 64,
    WINDOW = 4,      /* This many entries of the index are compared at once. */
    LOOK_AHEAD = 16, /* The index is prefetched this many keys ahead. */
    LINE_BYTES = 64,
    MOST_PREFETCHED_BYTES = 8 * LINE_BYTES,
};

kl_hash_map kl_hash_map_empty(kl_budget *budget, size_t value_bytes) {
    /* A narrow value needs no group, since it shares a cache line with its slot. */
    uint32_t bits = value_bytes > NARROW_BYTES ? GROUP_BITS : 0;
    size_t group_bytes = (((sizeof(kl_map_slot) + value_bytes) << bits) + 7) / 8 * 8;
    return (kl_hash_map){
        .budget = budget, .value_bytes = value_bytes, .group_bytes = group_bytes, .group_bits = bits};
}

void kl_hash_map_free(kl_hash_map *map) {
    kl_region_free(&map->groups, map->budget);
    kl_region_free(&map->index, map->budget);
}

/* The tag is the low half of the hash. Keys arrive sorted by the high half, and placed by that they would
 * pile up. */
static uint32_t tag_of(uint64_t key) { return (uint32_t)kl_mix(key); }
static uint64_t entry_of(uint64_t key, uint32_t slot) { return (uint64_t)tag_of(key) << 32 | (slot + 1); }
static uint64_t *entries(const kl_hash_map *map) { return (uint64_t *)map->index.data; }
static uint32_t home(const kl_hash_map *map, uint64_t tag) { return (uint32_t)(tag * map->index_size >> 32); }
static uint32_t after(const kl_hash_map *map, uint32_t at) { return at + 1 == map->index_size ? 0 : at + 1; }

/* Returns the first entry from `at` on that has the tag or is empty. */
static uint32_t probe(const kl_hash_map *map, uint32_t at, uint32_t tag) {
    const uint64_t *index = entries(map);
    while (index[at] >> 32 != tag && index[at]) at = after(map, at);
    return at;
}

/* A branch on how far along its probe a key lies would often be mispredicted, so the first entries are
 * compared without one. Returns the first of them that has the tag, or else `at`. */
static uint32_t scan_window(const kl_hash_map *map, uint32_t at, uint32_t tag) {
    if (at + WINDOW > map->index_size) return at;
    unsigned matches = 1 << WINDOW;
#pragma GCC unroll 4
    for (unsigned i = 0; i < WINDOW; i++) matches |= (unsigned)(entries(map)[at + i] >> 32 == tag) << i;
    return at + (unsigned)__builtin_ctz(matches) % WINDOW;
}

static uint32_t slot_at(const kl_hash_map *map, uint32_t at) { return (uint32_t)entries(map)[at] - 1; }

/* Unless it is inlined first, GCC finds that it has no effect and drops the call. */
static inline __attribute__((always_inline)) void prefetch_slot(const kl_hash_map *map, uint32_t slot,
                                                                size_t bytes) {
    const char *value = kl_hash_map_value(map, slot);
    __builtin_prefetch(kl_hash_map_slot(map, slot));
    for (size_t at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch(value + at);
    if (bytes) __builtin_prefetch(value + bytes - 1);
}

/* Two keys can share a tag, so this continues the probe until it has the key's own slot, or KL_NO_SLOT. */
static inline uint32_t confirm(const kl_hash_map *map, uint64_t key, uint32_t tag, uint32_t at,
                               uint32_t slot) {
    while (slot != KL_NO_SLOT && kl_hash_map_slot(map, slot)->key != key) {
        at = probe(map, after(map, at), tag);
        slot = slot_at(map, at);
    }
    return slot;
}

uint32_t kl_hash_map_find_one(const kl_hash_map *map, uint64_t key) {
    if (!map->count) return KL_NO_SLOT;
    uint32_t tag = tag_of(key), at = probe(map, home(map, tag), tag);
    return confirm(map, key, tag, at, slot_at(map, at));
}

/* This works in three stages, each of which prefetches what the next one reads. The second follows the first
 * at a short distance, so that memory is busy while it computes. */
void kl_hash_map_find(const kl_hash_map *given, const uint64_t *keys, size_t count, size_t wanted_bytes,
                      uint32_t *slots) {
    /* No store can alias a local copy, so its fields stay in registers. */
    const kl_hash_map copy = *given, *map = &copy;
    assert(count <= KL_HASH_MAP_BATCH);
    if (!map->count) {
        for (size_t i = 0; i < count; i++) slots[i] = KL_NO_SLOT;
        return;
    }
    uint32_t tags[KL_HASH_MAP_BATCH], at[KL_HASH_MAP_BATCH];
    for (size_t next = 0; next < count + LOOK_AHEAD; next++) {
        if (next < count) {
            tags[next] = tag_of(keys[next]);
            at[next] = home(map, tags[next]);
            __builtin_prefetch(entries(map) + at[next]);
            __builtin_prefetch(entries(map) + KL_MIN(at[next] + WINDOW - 1, map->index_size));
        }
        if (next < LOOK_AHEAD) continue;
        size_t i = next - LOOK_AHEAD;
        at[i] = probe(map, scan_window(map, at[i], tags[i]), tags[i]);
        slots[i] = slot_at(map, at[i]);
        if (slots[i] != KL_NO_SLOT) prefetch_slot(map, slots[i], KL_MIN(wanted_bytes, MOST_PREFETCHED_BYTES));
    }
    for (size_t i = 0; i < count; i++) slots[i] = confirm(map, keys[i], tags[i], at[i], slots[i]);
}

static void place(kl_hash_map *map, uint64_t entry) {
    uint32_t at = home(map, entry >> 32);
    while (entries(map)[at]) at = after(map, at);
    entries(map)[at] = entry;
}

/* Entries lie almost in the order of their tags, so this reads and writes in sequence. */
static kl_code grow_index(kl_hash_map *map, uint32_t size, kl_error *err) {
    kl_region old = map->index, index = {0};
    uint32_t old_size = map->index_size;
    if (kl_region_reserve(&index, size * sizeof(uint64_t), map->budget, err)) return err->code;
    map->index = index;
    map->index_size = size;
    const uint64_t *old_entries = (const uint64_t *)old.data;
    for (uint32_t i = 0; i < old_size; i++)
        if (old_entries[i]) place(map, old_entries[i]);
    kl_region_free(&old, map->budget);
    return KL_OK;
}

static kl_code reserve_slots(kl_hash_map *map, size_t count, kl_error *err) {
    if (count > MOST_SLOTS)
        return kl_fail(err, KL_ENOMEM, 0, "a shard of a table is at its limit of %d keys", MOST_SLOTS);
    size_t end = kl_hash_map_value_offset(map, (uint32_t)count - 1) + map->value_bytes;
    return kl_region_reserve(&map->groups, end, map->budget, err);
}

kl_code kl_hash_map_reserve(kl_hash_map *map, size_t count, kl_error *err) {
    if (map->index_size || count < FIRST_ENTRIES) return KL_OK;
    return reserve_slots(map, count, err) ? err->code : grow_index(map, (uint32_t)(count + count / 2), err);
}

static kl_code take_slot(kl_hash_map *map, uint32_t *slot, kl_error *err) {
    if (map->count < map->slot_count) {
        *slot = map->first_free;
        map->first_free = (uint32_t)kl_hash_map_slot(map, *slot)->key;
        return KL_OK;
    }
    if (reserve_slots(map, (size_t)map->slot_count + 1, err)) return err->code;
    *slot = map->slot_count++;
    return KL_OK;
}

kl_code kl_hash_map_add(kl_hash_map *map, uint64_t key, uint64_t last, uint32_t *slot, kl_error *err) {
    bool crowded = ((uint64_t)map->count + 1) * 5 > (uint64_t)map->index_size * 4;
    /* Shards fill at one pace. Starting from different sizes, they do not all grow in the same step. */
    uint32_t size = map->index_size, larger = size ? size + size / 2 : FIRST_ENTRIES + tag_of(key) % 32;
    if ((crowded && grow_index(map, larger, err)) || take_slot(map, slot, err)) return err->code;
    *kl_hash_map_slot(map, *slot) = (kl_map_slot){key, last};
    place(map, entry_of(key, *slot));
    map->count++;
    return KL_OK;
}

static uint32_t distance(const kl_hash_map *map, uint32_t from, uint32_t to) {
    return to >= from ? to - from : to + map->index_size - from;
}

void kl_hash_map_remove(kl_hash_map *map, uint32_t slot) {
    uint64_t *index = entries(map), entry = entry_of(kl_hash_map_slot(map, slot)->key, slot);
    uint32_t gap = home(map, entry >> 32);
    while (index[gap] != entry) gap = after(map, gap);
    /* There are no tombstones: each later entry whose probe passes the gap moves back into it. */
    for (uint32_t at = after(map, gap); index[at]; at = after(map, at)) {
        if (distance(map, home(map, index[at] >> 32), at) < distance(map, gap, at)) continue;
        index[gap] = index[at];
        gap = at;
    }
    index[gap] = 0;
    *kl_hash_map_slot(map, slot) = (kl_map_slot){map->first_free, KL_FREE_SLOT};
    map->first_free = slot;
    map->count--;
}
