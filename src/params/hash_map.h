/* hash_map.h: a map from 64-bit keys to values of one size. Each value lies in a numbered slot, which it
 * keeps until it is removed. A key takes 26 to 31 bytes beside its value. Several threads may find keys at
 * once, if none changes the map. */
#ifndef KL_PARAMS_HASH_MAP_H
#define KL_PARAMS_HASH_MAP_H

#include "params/table_memory.h"

#define KL_NO_SLOT UINT32_MAX
#define KL_FREE_SLOT UINT64_MAX

/* This many keys are worth prefetching together. */
enum { KL_HASH_MAP_BATCH = 128 };

typedef struct {
    uint64_t key;  /* In a free slot, this is the number of the next free one. */
    uint64_t last; /* The last step that saw the key, or KL_FREE_SLOT. */
} kl_map_slot;

/* Slots lie in groups, each followed by the group's values. So a slot and its value mostly share a page,
 * which saves translating a second address, and a scan of the slots still reads little else. */
typedef struct {
    kl_budget *budget;
    size_t value_bytes, group_bytes;
    uint32_t group_bits; /* A group has 2^group_bits slots. */
    kl_region groups;
    /* The index uses linear probing. An entry has 32 bits of the hash above slot + 1, or is 0 if empty. */
    kl_region index;
    uint32_t index_size;        /* This counts entries. */
    uint32_t count, slot_count; /* The other slots are free, and are reused first. */
    uint32_t first_free;
} kl_hash_map;

kl_hash_map kl_hash_map_empty(kl_budget *budget, size_t value_bytes);
void kl_hash_map_free(kl_hash_map *map);

static inline size_t kl_hash_map_value_offset(const kl_hash_map *map, uint32_t slot) {
    uint32_t group = slot >> map->group_bits, within = slot - (group << map->group_bits);
    return group * map->group_bytes + (sizeof(kl_map_slot) << map->group_bits) + within * map->value_bytes;
}

/* The pointers that these two return are valid until the next kl_hash_map_add. */
static inline kl_map_slot *kl_hash_map_slot(const kl_hash_map *map, uint32_t slot) {
    uint32_t group = slot >> map->group_bits, within = slot - (group << map->group_bits);
    return (kl_map_slot *)(map->groups.data + group * map->group_bytes) + within;
}
static inline void *kl_hash_map_value(const kl_hash_map *map, uint32_t slot) {
    return map->groups.data + kl_hash_map_value_offset(map, slot);
}

/* Finds the slots of at most KL_HASH_MAP_BATCH keys, with KL_NO_SLOT for an absent one, and prefetches the
 * first `wanted_bytes` of their values. */
void kl_hash_map_find(const kl_hash_map *map, const uint64_t *keys, size_t count, size_t wanted_bytes,
                      uint32_t *slots);
uint32_t kl_hash_map_find_one(const kl_hash_map *map, uint64_t key); /* It does no prefetching. */
/* Makes room for `count` keys in an empty map, which is quicker than growing by steps. */
kl_code kl_hash_map_reserve(kl_hash_map *map, size_t count, kl_error *err);
/* The key must be absent. Its value is left for the caller to set. */
kl_code kl_hash_map_add(kl_hash_map *map, uint64_t key, uint64_t last, uint32_t *slot, kl_error *err);
void kl_hash_map_remove(kl_hash_map *map, uint32_t slot);

#endif
