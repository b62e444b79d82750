/* partition.h: the weights and optimizer state of one partition, which is a block of a dense tensor or a
 * shard of a table. Only one thread at a time may use a partition. */
#ifndef KL_PARAMS_PARTITION_H
#define KL_PARAMS_PARTITION_H

#include "base/blob.h"
#include "job/commit.h"
#include "job/spec.h"
#include "params/table.h"

/* What a step does to a partition: a gradient, a buffer's new values, or in step 0 the initial values. If it
 * is zeroed, the step has nothing for the partition, which differs from a gradient of zeros. */
typedef struct {
    void *dense;
    kl_rows rows;
    bool is_difference;  /* The buffer's values are to be added to it, as in async mode. */
    uint32_t size_bytes; /* Of `dense`. */
} kl_partition_update;

/* It is zeroed while the server does not hold the partition. */
typedef struct {
    const kl_spec *spec;
    const kl_partition *partition;
    kl_budget *budget;
    kl_table *table;
    kl_blob *values;  /* A dense partition has its weights here, and then the optimizer's state. */
    uint64_t updates; /* How often the optimizer has run on them, or on a table before this job. */
    int64_t changed;  /* The version that last changed them, or a later one. */
    kl_blob *pinned;  /* The values of a snapshot that has yet to be read. */
    uint64_t pinned_updates;
} kl_part;

/* Gives the seed of a table's unseen rows, which is that of the first job in its lineage. */
uint64_t kl_table_seed(const kl_spec *spec, const kl_table_config *table);

/* `spec` and `budget` must outlive the part. It must be closed after a failure too. */
kl_code kl_part_open(kl_part *part, const kl_spec *spec, uint32_t partition, kl_budget *budget,
                     kl_error *err);
void kl_part_close(kl_part *part);
/* Call it for every commit. After a failure the part can only be closed. */
kl_code kl_part_apply(kl_part *part, const kl_commit *commit, const kl_partition_update *change,
                      kl_error *err);

/* Whether the part holds the gradient of that commit. */
bool kl_part_has_gradient(const kl_part *part, const kl_commit *commit);

/* These work as the functions of the same names in table_snapshot.h do. */
bool kl_part_snapshot_begin(kl_part *part, int64_t since);
void kl_part_snapshot_read(kl_part *part, size_t limit_bytes, kl_buf *block);
void kl_part_snapshot_abandon(kl_part *part);
kl_code kl_part_load(kl_part *part, kl_span block, kl_error *err);
bool kl_part_loaded(kl_part *part, int64_t step);

#endif
