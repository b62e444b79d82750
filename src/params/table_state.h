/* table_state.h: the inside of a table, shared by table.c and table_snapshot.c.
 *
 * One number for each key, the step that last named it, decides everything that depends on time:
 *   - A key is forgotten if that step is too old, whether or not a sweep has freed its slot yet. So eviction
 *     is exact without a list by age, and snapshots need no record of deletions.
 *   - A snapshot holds the keys whose last step lies in a range. Naming a key takes it out of that range, so
 *     it is set aside at most once, and keys that come later never enter it. */
#ifndef KL_PARAMS_TABLE_STATE_H
#define KL_PARAMS_TABLE_STATE_H

#include "base/util.h"
#include "params/hash_map.h"
#include "params/table_shape.h"

/* A key is in one part at most. A candidate's value is how often it has come, as a uint32_t. */
enum { KL_PART_ROWS, KL_PART_CANDIDATES, KL_PARTS };

typedef struct kl_table_part {
    kl_hash_map pool;
    uint32_t sweep_at; /* where the next sweep starts */
    uint32_t cursor;   /* the snapshot has read the slots before it */
    kl_region aside;   /* records that the snapshot still needs, of keys that have changed since */
    size_t aside_bytes;
} kl_table_part;

struct kl_table {
    kl_table_shape shape;
    kl_budget *budget;
    kl_table_part parts[KL_PARTS];
    uint64_t step;   /* the last applied */
    uint64_t loaded; /* the step that it was loaded at: when a row last changed before that is not known */
    struct {
        bool open;
        uint64_t first, step; /* the last steps that it holds; none if first is step + 1 */
    } snapshot;
};

/* Once `step` is applied, keys last named before this are forgotten. */
static inline uint64_t kl_table_oldest(const kl_table *table, uint64_t step) {
    uint32_t age = table->shape.evict_steps;
    return age && step >= age ? step - age + 1 : 0;
}

static inline bool kl_snapshot_covers(const kl_table *table, uint64_t last) {
    return last - table->snapshot.first < table->snapshot.step + 1 - table->snapshot.first;
}

static inline bool kl_snapshot_needs(const kl_table *table, const kl_table_part *part, uint32_t slot) {
    if (!table->snapshot.open || slot < part->cursor) return false;
    return kl_snapshot_covers(table, kl_hash_map_slot(&part->pool, slot)->last);
}

/* Looks at the next `count` slots, and frees those of forgotten keys that the snapshot does not need. */
static inline void kl_table_sweep(const kl_table *table, kl_table_part *part, size_t count) {
    uint64_t oldest = kl_table_oldest(table, table->step);
    if (!oldest) return;
    for (count = KL_MIN(count, part->pool.slot_count); count; count--, part->sweep_at++) {
        if (part->sweep_at == part->pool.slot_count) part->sweep_at = 0;
        if (kl_hash_map_slot(&part->pool, part->sweep_at)->last < oldest &&
            !kl_snapshot_needs(table, part, part->sweep_at))
            kl_hash_map_remove(&part->pool, part->sweep_at);
    }
}

#endif
