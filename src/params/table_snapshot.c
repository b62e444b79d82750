/* Snapshots of a table, written and loaded. A block is a run of sections, each with records of one part:
 *
 *     section: u8 format, u8 part, u64 the snapshot's step, u64 bytes a record, u64 count, the records
 *     record:  u64 key, u64 last step (only if the table evicts), the value
 *
 * A record replaces whatever an earlier snapshot said of its key. */
#include "params/table_snapshot.h"

#include <string.h>

#include "base/util.h"
#include "params/table_state.h"

enum { FORMAT = 1 };

static size_t head_bytes(const kl_table *table) {
    return table->shape.evict_steps ? sizeof(kl_map_slot) : sizeof(uint64_t);
}

static size_t record_bytes(const kl_table *table, const kl_table_part *part) {
    return head_bytes(table) + part->map.value_bytes;
}

static void write_record(const kl_table *table, const kl_table_part *part, uint32_t slot, uint8_t *to) {
    memcpy(to, kl_hash_map_slot(&part->map, slot), head_bytes(table));
    memcpy(to + head_bytes(table), kl_hash_map_value(&part->map, slot), part->map.value_bytes);
}

kl_code kl_snapshot_set_aside(const kl_table *table, kl_table_part *part, uint32_t slot, kl_error *err) {
    size_t end = part->aside_bytes + record_bytes(table, part);
    if (kl_region_reserve(&part->aside, end, table->budget, err))
        return kl_wrap(err, "keep rows for the checkpoint being written");
    write_record(table, part, slot, part->aside.data + part->aside_bytes);
    part->aside_bytes = end;
    return KL_OK;
}

size_t kl_table_snapshot_backlog(const kl_table *table) {
    return table->parts[KL_PART_ROWS].aside_bytes + table->parts[KL_PART_CANDIDATES].aside_bytes;
}

void kl_table_snapshot_abandon(kl_table *table) {
    if (!table->snapshot.open) return;
    table->snapshot.open = false;
    for (size_t i = 0; i < KL_PARTS; i++) {
        kl_region_free(&table->parts[i].aside, table->budget);
        table->parts[i].aside_bytes = 0;
    }
}

bool kl_table_snapshot_begin(kl_table *table, int64_t since) {
    kl_table_snapshot_abandon(table);
    bool whole = since < (int64_t)table->loaded;
    table->snapshot.first = KL_MAX(whole ? 0 : (uint64_t)since + 1, kl_table_oldest(table, table->step));
    table->snapshot.step = table->step;
    table->snapshot.open = true;
    for (size_t i = 0; i < KL_PARTS; i++) table->parts[i].cursor = 0;
    return whole;
}

/* This and read_slots append at most `most` records, and return how many they did. */
static size_t read_aside(const kl_table *table, kl_table_part *part, size_t most, kl_buf *block) {
    size_t size = record_bytes(table, part), count = KL_MIN(most, part->aside_bytes / size);
    if (!count) return 0;
    part->aside_bytes -= count * size;
    kl_write_bytes(block, part->aside.data + part->aside_bytes, count * size);
    if (!part->aside_bytes) kl_region_free(&part->aside, table->budget);
    return count;
}

static size_t read_slots(const kl_table *table, kl_table_part *part, size_t most, kl_buf *block) {
    size_t size = record_bytes(table, part), count = 0;
    while (count < most && part->cursor < part->map.slot_count) {
        uint32_t slots[KL_HASH_MAP_BATCH], at = part->cursor, end = part->map.slot_count;
        size_t n = 0, wanted = KL_MIN(most - count, KL_HASH_MAP_BATCH);
        for (; n < wanted && at < end; at++) {
            slots[n] = at;
            n += kl_snapshot_covers(table, kl_hash_map_slot(&part->map, at)->last);
        }
        for (size_t i = 0; i < n; i++) __builtin_prefetch(kl_hash_map_value(&part->map, slots[i]));
        uint8_t *to = kl_buf_extend(block, n * size);
        if (!to) break;
        for (size_t i = 0; i < n; i++) write_record(table, part, slots[i], to + i * size);
        part->cursor = at;
        count += n;
    }
    return count;
}

/* Appends a section, unless the part has no records left. */
static void read_part(kl_table *table, size_t which, size_t limit_bytes, kl_buf *block) {
    kl_table_part *part = &table->parts[which];
    size_t start = block->size, most = KL_MAX(limit_bytes / record_bytes(table, part), 1);
    kl_write_u8(block, FORMAT);
    kl_write_u8(block, (uint8_t)which);
    kl_write_u64(block, table->snapshot.step);
    kl_write_u64(block, record_bytes(table, part));
    size_t count_at = block->size;
    kl_write_u64(block, 0);
    uint64_t count = read_aside(table, part, most, block);
    count += read_slots(table, part, most - count, block);
    if (count && !block->failed)
        memcpy(block->data + count_at, &count, sizeof count);
    else
        block->size = start;
}

void kl_table_snapshot_read(kl_table *table, size_t limit_bytes, kl_buf *block) {
    if (!table->snapshot.open) return;
    size_t start = block->size;
    bool over = true;
    for (size_t i = 0; i < KL_PARTS; i++) {
        size_t used = block->size - start;
        if (!used || used < limit_bytes) read_part(table, i, limit_bytes - used, block);
        const kl_table_part *part = &table->parts[i];
        over = over && !part->aside_bytes && part->cursor == part->map.slot_count;
    }
    if (block->failed)
        kl_table_snapshot_abandon(table);
    else if (over)
        table->snapshot.open = false;
}

/* Frees the keys that had expired by `step`, so that loading a series of snapshots needs no more memory than
 * training did. */
static void advance(kl_table *table, uint64_t step) {
    if (step <= table->step) return;
    table->step = step;
    for (size_t i = 0; i < KL_PARTS; i++) kl_table_sweep(table, &table->parts[i], SIZE_MAX);
}

static bool plausible(const kl_table *table, size_t which, kl_map_slot head, const uint8_t *value) {
    if (head.last > table->step || head.last < kl_table_oldest(table, table->step)) return false;
    uint32_t seen;
    memcpy(&seen, value, sizeof seen);
    seen &= ~KL_LATE_COUNT;
    return which == KL_PART_ROWS || (table->shape.admit_count > 1 && seen < table->shape.admit_count);
}

static kl_code load_record(kl_table *table, size_t which, const uint8_t *record, kl_error *err) {
    kl_hash_map *map = &table->parts[which].map, *other = &table->parts[KL_PARTS - 1 - which].map;
    const uint8_t *value = record + head_bytes(table);
    kl_map_slot head = {0};
    memcpy(&head, record, head_bytes(table));
    if (!plausible(table, which, head, value))
        return kl_fail(err, KL_ECORRUPT, 0, "a table's snapshot gives a key an impossible step or count");
    uint32_t slot = kl_hash_map_find_one(other, head.key);
    if (slot != KL_NO_SLOT) kl_hash_map_remove(other, slot);
    slot = kl_hash_map_find_one(map, head.key);
    if (slot == KL_NO_SLOT && kl_hash_map_add(map, head.key, head.last, &slot, err)) return err->code;
    *kl_hash_map_slot(map, slot) = head;
    memcpy(kl_hash_map_value(map, slot), value, map->value_bytes);
    return KL_OK;
}

/* This only warms the cache. A damaged block may repeat a key, so each is looked up again when its turn
 * comes. */
static void prefetch_keys(const kl_hash_map *map, const uint8_t *records, size_t size, size_t count) {
    uint64_t keys[KL_HASH_MAP_BATCH] = {0};
    uint32_t slots[KL_HASH_MAP_BATCH];
    for (size_t i = 0; i < count; i++) memcpy(&keys[i], records + i * size, sizeof *keys);
    kl_hash_map_find(map, keys, count, map->value_bytes, slots);
}

static kl_code load_section(kl_table *table, kl_reader *in, kl_error *err) {
    uint8_t format = kl_read_u8(in), which = kl_read_u8(in);
    uint64_t step = kl_read_u64(in), size = kl_read_u64(in), count = kl_read_u64(in);
    if (format != FORMAT)
        return kl_fail(err, KL_ECORRUPT, 0, "a table's snapshot has format %d, not %d", format, FORMAT);
    if (in->failed || which >= KL_PARTS || !size || count > in->left / size || step > INT64_MAX)
        return kl_fail(err, KL_ECORRUPT, 0, "a table's snapshot is cut short or damaged");
    if (size != record_bytes(table, &table->parts[which]))
        return kl_fail(err, KL_ECORRUPT, 0, "a table's snapshot is for another width, optimizer or eviction");
    if (step < table->step) return kl_fail(err, KL_ECORRUPT, 0, "a table's snapshots are out of order");
    advance(table, step);
    if (kl_hash_map_reserve(&table->parts[which].map, count, err)) return err->code;
    const uint8_t *record = kl_read_bytes(in, count * size);
    for (uint64_t i = 0; i < count; i++, record += size) {
        if (i % KL_HASH_MAP_BATCH == 0)
            prefetch_keys(&table->parts[which].map, record, size, KL_MIN(count - i, KL_HASH_MAP_BATCH));
        if (load_record(table, which, record, err)) return err->code;
    }
    return KL_OK;
}

kl_code kl_table_load(kl_table *table, const uint8_t *block, size_t size_bytes, kl_error *err) {
    kl_table_snapshot_abandon(table);
    kl_reader in = {.at = block, .left = size_bytes};
    while (in.left)
        if (load_section(table, &in, err)) return err->code;
    return KL_OK;
}

bool kl_table_loaded(kl_table *table, uint64_t step) {
    advance(table, step);
    table->loaded = table->step;
    return table->step == step;
}
