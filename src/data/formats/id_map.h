/* id_map.h: a hash map from 64-bit ids to small numbers. */
#ifndef KL_DATA_FORMATS_ID_MAP_H
#define KL_DATA_FORMATS_ID_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/hash.h"

typedef struct {
    uint64_t id;
    uint32_t number_plus_one; /* It is 0 in a free slot. */
} kl_id_slot;

/* Zeroed is empty; free(ids.slots) releases it. */
typedef struct {
    kl_id_slot *slots;
    size_t count, capacity;
} kl_id_map;

static inline kl_id_slot *kl_id_map_home(const kl_id_map *ids, uint64_t id) {
    return &ids->slots[id * KL_GOLDEN >> (__builtin_clzll(ids->capacity) + 1)];
}

/* Returns the id's slot, or the free one where it belongs. The map must not be empty. */
static inline kl_id_slot *kl_id_map_slot(const kl_id_map *ids, uint64_t id) {
    size_t at = (size_t)(kl_id_map_home(ids, id) - ids->slots);
    while (ids->slots[at].number_plus_one && ids->slots[at].id != id) at = (at + 1) & (ids->capacity - 1);
    return &ids->slots[at];
}

/* Returns the id's number, or -1 if it is absent. */
static inline int32_t kl_id_map_find(const kl_id_map *ids, uint64_t id) {
    return ids->count ? (int32_t)kl_id_map_slot(ids, id)->number_plus_one - 1 : -1;
}

/* An id that is there already keeps its number. False if out of memory. */
bool kl_id_map_add(kl_id_map *ids, uint64_t id, size_t number);

#endif
