/* table_state.h: the inside of a table, which table.c and table_snapshot.c share.
 *
 * Each key records the last step that saw it, and that one number decides everything that depends on time.
 *
 * A key has expired if that step is too old, whether or not a sweep has freed its slot yet. So eviction is
 * exact with no list by age, and snapshots need no record of deletions.
 *
 * A snapshot holds the keys whose last step lies in a range. A new step takes a key out of that range, so it
 * is set aside at most once, and keys that come later never enter the snapshot. */
#ifndef KL_PARAMS_TABLE_STATE_H
#define KL_PARAMS_TABLE_STATE_H

#include "base/util.h"
#include "params/hash_map.h"
#include "params/table_shape.h"

/* A table has two parts: its rows, and the candidates that have not been admitted yet. A key is in at most
 * one. A candidate's value is how often it has been seen, as a uint32_t. */
enum { KL_PART_ROWS, KL_PART_CANDIDATES, KL_PARTS };

/* The first epoch counts every record, so later ones leave its counts alone. This bit of a candidate's value
 * marks a count that began after that, as an evicted key's does, and which must therefore go on. */
#define KL_LATE_COUNT 0x80000000U

typedef struct kl_table_part {
    kl_hash_map map;
    uint32_t sweep_at; /* The next sweep starts at this slot. */
    uint32_t cursor;   /* The snapshot has read the slots before this one. */
    kl_region aside;   /* The old records of keys that changed before the snapshot read them. */
    size_t aside_bytes;
} kl_table_part;

struct kl_table {
    kl_table_shape shape;
    kl_budget *budget;
    kl_table_part parts[KL_PARTS];
    uint64_t step;   /* The last step that was applied. */
    uint64_t loaded; /* The step at which it was loaded. When a row changed before that is not known. */
    struct {
        bool open;
        /* It has the keys last seen in this range of steps, which may be empty. */
        uint64_t first, step;
    } snapshot;
};

/* Once `step` is applied, keys that were last seen before the result have expired. */
static inline uint64_t kl_table_oldest(const kl_table *table, uint64_t step) {
    uint32_t age = table->shape.evict_steps;
    return age && step >= age ? step - age + 1 : 0;
}

static inline bool kl_snapshot_covers(const kl_table *table, uint64_t last) {
    return last - table->snapshot.first < table->snapshot.step + 1 - table->snapshot.first;
}

static inline bool kl_snapshot_needs(const kl_table *table, const kl_table_part *part, uint32_t slot) {
    if (!table->snapshot.open || slot < part->cursor) return false;
    return kl_snapshot_covers(table, kl_hash_map_slot(&part->map, slot)->last);
}

/* Looks at the next `count` slots, and frees those of expired keys that the snapshot does not need. */
static inline void kl_table_sweep(const kl_table *table, kl_table_part *part, size_t count) {
    uint64_t oldest = kl_table_oldest(table, table->step);
    if (!oldest) return;
    for (count = KL_MIN(count, part->map.slot_count); count; count--, part->sweep_at++) {
        if (part->sweep_at == part->map.slot_count) part->sweep_at = 0;
        if (kl_hash_map_slot(&part->map, part->sweep_at)->last < oldest &&
            !kl_snapshot_needs(table, part, part->sweep_at))
            kl_hash_map_remove(&part->map, part->sweep_at);
    }
}

#endif
