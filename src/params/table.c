#include "params/table.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "job/optimizer_settings.h"
#include "params/optimizer_step.h"
#include "params/row_ops.h"
#include "params/table_state.h"

/* This many slots are swept for each key that is added. Under steady turnover, evicted keys then hold at most
 * about one slot in this many. */
enum { SWEEP_RATE = 16 };

kl_code kl_table_open(const kl_table_shape *shape, kl_budget *budget, kl_table **out, kl_error *err) {
    *out = NULL;
    if (!shape->width) return kl_fail(err, KL_EINVAL, 0, "a table's width must be at least 1");
    if (kl_optimizer_check(&shape->optimizer, err) || kl_budget_take(budget, sizeof(kl_table), err))
        return err->code;
    kl_table *table = malloc(sizeof *table);
    if (!table) {
        kl_budget_give(budget, sizeof *table);
        return kl_fail_memory(err);
    }
    size_t row_bytes = sizeof(float) * shape->width * (1 + kl_optimizer_state_count(&shape->optimizer));
    *table = (kl_table){.shape = *shape, .budget = budget};
    table->parts[KL_PART_ROWS].map = kl_hash_map_empty(budget, row_bytes);
    table->parts[KL_PART_CANDIDATES].map = kl_hash_map_empty(budget, sizeof(uint32_t));
    *out = table;
    return KL_OK;
}

void kl_table_close(kl_table *table) {
    if (!table) return;
    kl_table_snapshot_abandon(table);
    for (size_t i = 0; i < KL_PARTS; i++) kl_hash_map_free(&table->parts[i].map);
    kl_budget_give(table->budget, sizeof *table);
    free(table);
}

void kl_table_lookup(const kl_table *table, const uint64_t *keys, size_t count, float *rows) {
    const kl_hash_map *map = &table->parts[KL_PART_ROWS].map;
    const kl_table_shape *shape = &table->shape;
    uint64_t oldest = kl_table_oldest(table, table->step);
    size_t weight_bytes = shape->width * sizeof(float);
    for (size_t start = 0; start < count; start += KL_HASH_MAP_BATCH) {
        uint32_t slots[KL_HASH_MAP_BATCH];
        size_t n = KL_MIN(count - start, KL_HASH_MAP_BATCH);
        kl_hash_map_find(map, keys + start, n, weight_bytes, slots);
        for (size_t i = 0; i < n; i++) {
            float *row = rows + (start + i) * shape->width;
            if (slots[i] != KL_NO_SLOT && kl_hash_map_slot(map, slots[i])->last >= oldest)
                kl_row_copy(row, kl_hash_map_value(map, slots[i]), shape->width);
            else
                kl_rows_initial(shape->seed, shape->init_scale, keys[start + i], shape->width, row);
        }
    }
}

kl_code kl_table_assign(kl_table *table, const kl_rows *rows, kl_error *err) {
    assert(!table->snapshot.open);
    kl_hash_map *map = &table->parts[KL_PART_ROWS].map;
    size_t width = table->shape.width;
    for (size_t start = 0; start < rows->count; start += KL_HASH_MAP_BATCH) {
        uint32_t slots[KL_HASH_MAP_BATCH];
        size_t n = KL_MIN(rows->count - start, KL_HASH_MAP_BATCH);
        kl_hash_map_find(map, rows->keys + start, n, 0, slots);
        for (size_t i = 0; i < n; i++) {
            if (slots[i] == KL_NO_SLOT && kl_hash_map_add(map, rows->keys[start + i], 0, &slots[i], err))
                return err->code;
            float *values = kl_hash_map_value(map, slots[i]);
            memcpy(values, rows->gradients + (start + i) * width, width * sizeof(float));
            kl_update_reset(&table->shape.optimizer, values, width);
        }
    }
    return KL_OK;
}

/* Finds keys, and records that the step being applied has seen them. Those that had expired are removed, and
 * reported as absent. */
static kl_code touch_keys(kl_table *table, kl_table_part *part, const uint64_t *keys, size_t count,
                          uint32_t *slots, kl_error *err) {
    uint64_t oldest = kl_table_oldest(table, table->step);
    kl_hash_map_find(&part->map, keys, count, part->map.value_bytes, slots);
    for (size_t i = 0; i < count; i++) {
        if (slots[i] == KL_NO_SLOT) continue;
        if (kl_snapshot_needs(table, part, slots[i]) && kl_snapshot_set_aside(table, part, slots[i], err))
            return err->code;
        kl_map_slot *slot = kl_hash_map_slot(&part->map, slots[i]);
        if (slot->last >= oldest) {
            slot->last = table->step + 1;
        } else {
            kl_hash_map_remove(&part->map, slots[i]);
            slots[i] = KL_NO_SLOT;
        }
    }
    return KL_OK;
}

static kl_code add_key(kl_table *table, kl_table_part *part, uint64_t key, uint32_t *slot, kl_error *err) {
    kl_table_sweep(table, part, SWEEP_RATE);
    return kl_hash_map_add(&part->map, key, table->step + 1, slot, err);
}

/* Counts a key that has no row. If that admits the key, it makes the row and sets *row to its slot. */
static kl_code count_key(kl_table *table, uint64_t key, uint64_t seen, uint32_t candidate, uint32_t *row,
                         kl_error *err) {
    const kl_table_shape *shape = &table->shape;
    kl_table_part *candidates = &table->parts[KL_PART_CANDIDATES], *rows = &table->parts[KL_PART_ROWS];
    uint32_t late = shape->repeats_after && table->step >= shape->repeats_after ? KL_LATE_COUNT : 0;
    if (candidate != KL_NO_SLOT) {
        uint32_t value = *(uint32_t *)kl_hash_map_value(&candidates->map, candidate);
        if (late & ~value) return KL_OK;
        seen += value & ~KL_LATE_COUNT;
    }
    if (shape->admit_count > 1 && seen < shape->admit_count) {
        if (candidate == KL_NO_SLOT && add_key(table, candidates, key, &candidate, err)) return err->code;
        *(uint32_t *)kl_hash_map_value(&candidates->map, candidate) =
            (uint32_t)KL_MIN(seen, ~KL_LATE_COUNT) | late;
        return KL_OK;
    }
    if (candidate != KL_NO_SLOT) kl_hash_map_remove(&candidates->map, candidate);
    if (add_key(table, rows, key, row, err)) return err->code;
    float *values = kl_hash_map_value(&rows->map, *row);
    kl_rows_initial(shape->seed, shape->init_scale, key, shape->width, values);
    kl_update_reset(&shape->optimizer, values, shape->width);
    return KL_OK;
}

/* Sets the slot of each key's row, or KL_NO_SLOT if the key is not admitted yet. */
static kl_code find_rows(kl_table *table, const uint64_t *keys, const uint32_t *seen, size_t count,
                         uint32_t *slots, kl_error *err) {
    uint64_t absent[KL_HASH_MAP_BATCH];
    uint32_t candidates[KL_HASH_MAP_BATCH];
    size_t origin[KL_HASH_MAP_BATCH], n = 0;
    if (touch_keys(table, &table->parts[KL_PART_ROWS], keys, count, slots, err)) return err->code;
    for (size_t i = 0; i < count; i++) {
        if (slots[i] != KL_NO_SLOT) continue;
        absent[n] = keys[i];
        origin[n++] = i;
    }
    if (!n) return KL_OK;
    if (touch_keys(table, &table->parts[KL_PART_CANDIDATES], absent, n, candidates, err)) return err->code;
    for (size_t k = 0; k < n; k++)
        if (count_key(table, absent[k], seen[origin[k]], candidates[k], &slots[origin[k]], err))
            return err->code;
    return KL_OK;
}

static kl_code update_rows(kl_table *table, const kl_rows *rows, const kl_update_params *rule,
                           kl_error *err) {
    size_t width = table->shape.width;
    for (size_t start = 0; start < rows->count; start += KL_HASH_MAP_BATCH) {
        uint32_t slots[KL_HASH_MAP_BATCH];
        float *values[KL_HASH_MAP_BATCH];
        const float *gradients[KL_HASH_MAP_BATCH];
        size_t n = KL_MIN(rows->count - start, KL_HASH_MAP_BATCH), admitted = 0;
        if (find_rows(table, rows->keys + start, rows->seen + start, n, slots, err)) return err->code;
        for (size_t i = 0; i < n; i++) {
            if (slots[i] == KL_NO_SLOT) continue;
            values[admitted] = kl_hash_map_value(&table->parts[KL_PART_ROWS].map, slots[i]);
            gradients[admitted++] = rows->gradients + (start + i) * width;
        }
        kl_kernels_chosen()->update(rule, values, gradients, admitted, width);
    }
    return KL_OK;
}

kl_code kl_table_apply(kl_table *table, uint64_t step, const kl_rows *rows, const kl_optimizer *optimizer,
                       uint64_t count, float scale, kl_error *err) {
    assert(step >= table->step);
    if (rows && rows->count) {
        assert(step > table->step);
        const kl_optimizer *declared = &table->shape.optimizer;
        if (kl_optimizer_state_count(optimizer) > kl_optimizer_state_count(declared))
            return kl_fail(err, KL_EINVAL, 0, "the step's optimizer needs more state than the table keeps");
        kl_update_params rule = kl_update_rule(optimizer, count, scale);
        table->step = step - 1;
        if (update_rows(table, rows, &rule, err)) return err->code;
    }
    table->step = step;
    return KL_OK;
}

static bool holds(const kl_map_slot *slot, uint64_t oldest) {
    return (slot->last >= oldest) & (slot->last != KL_FREE_SLOT);
}

uint64_t kl_table_rows(const kl_table *table) {
    const kl_hash_map *map = &table->parts[KL_PART_ROWS].map;
    uint64_t oldest = kl_table_oldest(table, table->step), count = 0;
    if (!oldest) return map->count;
    for (uint32_t i = 0; i < map->slot_count; i++) count += holds(kl_hash_map_slot(map, i), oldest);
    return count;
}

void kl_table_list(const kl_table *table, uint64_t *keys, float *rows) {
    const kl_hash_map *map = &table->parts[KL_PART_ROWS].map;
    uint64_t oldest = kl_table_oldest(table, table->step);
    for (uint32_t i = 0; i < map->slot_count; i++) {
        if (!holds(kl_hash_map_slot(map, i), oldest)) continue;
        *keys++ = kl_hash_map_slot(map, i)->key;
        kl_row_copy(rows, kl_hash_map_value(map, i), table->shape.width);
        rows += table->shape.width;
    }
}
