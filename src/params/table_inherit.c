/* table_inherit.c: fills a table from its job's parent. */
#include <assert.h>
#include <string.h>

#include "params/optimizer_step.h"
#include "params/table.h"
#include "params/table_state.h"

static kl_code add_row(kl_table *table, kl_map_slot head, const void *weights, kl_error *err) {
    kl_hash_map *map = &table->parts[KL_PART_ROWS].map;
    uint32_t slot = kl_hash_map_find_one(map, head.key);
    if (slot == KL_NO_SLOT && kl_hash_map_add(map, head.key, head.last, &slot, err)) return err->code;
    float *values = kl_hash_map_value(map, slot);
    memcpy(values, weights, table->shape.width * sizeof(float));
    kl_update_adopt(&table->shape.optimizer, values, table->shape.width);
    return KL_OK;
}

kl_code kl_table_adopt_row(kl_table *table, uint64_t key, const void *weights, kl_error *err) {
    return add_row(table, (kl_map_slot){key, table->step}, weights, err);
}

/* A key that has been seen often enough for a lower admission count gets its row when it next comes. */
static void limit_counts(kl_hash_map *candidates, uint32_t admit_count) {
    for (uint32_t slot = 0; slot < candidates->slot_count; slot++) {
        uint32_t *seen = kl_hash_map_value(candidates, slot);
        if (kl_hash_map_slot(candidates, slot)->last != KL_FREE_SLOT)
            *seen = KL_MIN(*seen & ~KL_LATE_COUNT, admit_count - 1);
    }
}

static void mark_seen(kl_hash_map *map, uint64_t step) {
    for (uint32_t slot = 0; slot < map->slot_count; slot++)
        if (kl_hash_map_slot(map, slot)->last != KL_FREE_SLOT) kl_hash_map_slot(map, slot)->last = step;
}

kl_code kl_table_inherit(kl_table *table, kl_table *parent, bool with_state, kl_error *err) {
    assert(table->budget == parent->budget && table->shape.width == parent->shape.width);
    kl_hash_map *rows = &parent->parts[KL_PART_ROWS].map, *candidates = &table->parts[KL_PART_CANDIDATES].map;
    if (with_state)
        KL_SWAP(table->parts[KL_PART_ROWS].map, *rows);
    else if (kl_hash_map_reserve(&table->parts[KL_PART_ROWS].map, rows->count, err))
        return err->code;
    for (uint32_t slot = 0; slot < rows->slot_count; slot++) {
        kl_map_slot head = *kl_hash_map_slot(rows, slot);
        if (head.last != KL_FREE_SLOT && add_row(table, head, kl_hash_map_value(rows, slot), err))
            return err->code;
    }
    if (table->shape.admit_count > 1) KL_SWAP(*candidates, parent->parts[KL_PART_CANDIDATES].map);
    if (table->shape.admit_count < parent->shape.admit_count)
        limit_counts(candidates, table->shape.admit_count);
    /* A parent that evicts nothing keeps no ages, so they count from now. */
    for (size_t i = 0; table->shape.evict_steps && !parent->shape.evict_steps && i < KL_PARTS; i++)
        mark_seen(&table->parts[i].map, table->step);
    return KL_OK;
}
