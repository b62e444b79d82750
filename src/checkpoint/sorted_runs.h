/* sorted_runs.h: an external merge sort of embedding tables by key. Each shard of a table becomes a sorted
 * run. The first runs stay in memory, and the rest wait in the job's storage, so no machine needs room for a
 * whole table. */
#ifndef KL_CHECKPOINT_SORTED_RUNS_H
#define KL_CHECKPOINT_SORTED_RUNS_H

#include <stdatomic.h>

#include "job/table_shards.h"
#include "storage/storage.h"

/* What all the tables of one sort share. Set the first two fields, and zero the rest. */
typedef struct {
    kl_storage *storage;
    const char *name; /* Two sorts of one name must be of the same tables. */
    _Atomic uint64_t bytes;
    bool lost; /* A stored run was gone or damaged, so sorting again may succeed. */
} kl_run_store;

typedef struct {
    uint64_t count;
    kl_buf held; /* It is empty if the run is in storage. */
} kl_sorted_run;

/* Set the first three fields, and zero the rest. */
typedef struct {
    kl_run_store *store;
    uint32_t table, width;
    kl_sorted_run runs[KL_SHARDS];
} kl_sorted_table;

/* Sorts one shard's keys and rows ([count, width]). Several threads may add different shards at once. */
kl_code kl_sorted_table_add(kl_sorted_table *table, uint32_t shard, const uint64_t *keys, const float *rows,
                            size_t count, kl_error *err);
uint64_t kl_sorted_table_count(const kl_sorted_table *table);

typedef kl_code kl_merge_output(void *context, const void *bytes, size_t n, kl_error *err);
/* Gives `output` each key, or else each row, in the order of the keys. */
kl_code kl_sorted_table_merge(const kl_sorted_table *table, bool rows, kl_merge_output *output, void *context,
                              kl_error *err);
void kl_sorted_table_free(kl_sorted_table *table);

/* Removes the stored runs, along with any that a killed process left. */
void kl_run_store_clear(kl_run_store *store);

#endif
