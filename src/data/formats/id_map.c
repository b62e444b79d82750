#include "data/formats/id_map.h"

#include <stdlib.h>

static bool grow(kl_id_map *ids) {
    kl_id_map larger = {.count = ids->count, .capacity = ids->capacity ? ids->capacity * 2 : 8};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots) return false;
    for (size_t i = 0; i < ids->capacity; i++)
        if (ids->slots[i].number_plus_one) *kl_id_map_slot(&larger, ids->slots[i].id) = ids->slots[i];
    free(ids->slots);
    *ids = larger;
    return true;
}

bool kl_id_map_add(kl_id_map *ids, uint64_t id, size_t number) {
    if (ids->count * 3 >= ids->capacity && !grow(ids)) return false;
    kl_id_slot *slot = kl_id_map_slot(ids, id);
    if (slot->number_plus_one) return true;
    *slot = (kl_id_slot){id, (uint32_t)number + 1};
    ids->count++;
    return true;
}
