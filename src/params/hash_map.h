/* hash_map.h: values of one size, found by 64-bit key. Each lies in a numbered slot, which it keeps until it
 * is removed; freed slots are used again first. Beside its value a key takes 26 to 31 bytes. */
#ifndef KL_PARAMS_HASH_MAP_H
#define KL_PARAMS_HASH_MAP_H

#include "params/table_memory.h"

#define KL_NO_SLOT UINT32_MAX
#define KL_FREE_SLOT UINT64_MAX

/* As many keys as are worth fetching from memory together. */
enum { KL_HASH_MAP_BATCH = 128 };

typedef struct {
    uint64_t key;  /* in a free slot, the next free one */
    uint64_t last; /* the step that last named the key, or KL_FREE_SLOT */
} kl_map_slot;

/* Slots lie in groups, each followed by the group's values. So a slot and its value mostly share a page,
 * which saves translating a second address, and a scan of the slots still reads little else. */
typedef struct {
    kl_budget *budget;
    size_t value_bytes, group_bytes;
    uint32_t group_bits; /* the logarithm of the slots in a group */
    kl_region groups;
    kl_region index;            /* linear probing. An entry is 32 bits of hash above slot + 1, or 0 */
    uint32_t index_size;        /* in entries */
    uint32_t count, slot_count; /* the difference is free */
    uint32_t first_free;
} kl_hash_map;

kl_hash_map kl_hash_map_empty(kl_budget *budget, size_t value_bytes);
void kl_hash_map_free(kl_hash_map *pool);

static inline size_t kl_hash_map_value_offset(const kl_hash_map *pool, uint32_t slot) {
    uint32_t group = slot >> pool->group_bits, within = slot - (group << pool->group_bits);
    return group * pool->group_bytes + (sizeof(kl_map_slot) << pool->group_bits) + within * pool->value_bytes;
}

/* Both are borrowed until the next kl_hash_map_add. */
static inline kl_map_slot *kl_hash_map_slot(const kl_hash_map *pool, uint32_t slot) {
    uint32_t group = slot >> pool->group_bits, within = slot - (group << pool->group_bits);
    return (kl_map_slot *)(pool->groups.data + group * pool->group_bytes) + within;
}
static inline void *kl_hash_map_value(const kl_hash_map *pool, uint32_t slot) {
    return pool->groups.data + kl_hash_map_value_offset(pool, slot);
}

/* Gives the slots of at most KL_HASH_MAP_BATCH keys, or KL_NO_SLOT, and starts to fetch the first
 * `wanted_bytes` of their values. */
void kl_hash_map_find(const kl_hash_map *pool, const uint64_t *keys, size_t count, size_t wanted_bytes,
                      uint32_t *slots);
uint32_t kl_hash_map_find_one(const kl_hash_map *pool, uint64_t key); /* with no fetching */
/* Makes room for that many keys in an empty pool, which is quicker than growing by steps. */
kl_code kl_hash_map_reserve(kl_hash_map *pool, size_t count, kl_error *err);
/* The key must be absent. Its value is left for the caller to set. */
kl_code kl_hash_map_add(kl_hash_map *pool, uint64_t key, uint64_t last, uint32_t *slot, kl_error *err);
void kl_hash_map_remove(kl_hash_map *pool, uint32_t slot);

#endif
