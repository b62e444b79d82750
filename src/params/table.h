/* table.h: one shard of an embedding table: rows with their optimizer state. One thread at a time per table.
 *
 * What a table holds, as seen through these functions, depends only on the commits applied to it: never on
 * lookups, on when snapshots were taken, or on whether it was loaded from them. */
#ifndef KL_PARAMS_TABLE_H
#define KL_PARAMS_TABLE_H

#include "params/sparse_rows.h"
#include "params/table_memory.h"
#include "params/table_snapshot.h"

enum { KL_TABLE_FIND_BYTES = 128 }; /* about what is read from memory to find a key */

/* The caller owns *out. `budget` must outlive it. An empty table takes little memory. */
kl_code kl_table_open(const kl_table_shape *shape, kl_budget *budget, kl_table **out, kl_error *err);
void kl_table_close(kl_table *table); /* accepts NULL */

/* Fills rows ([count, width]) as of the last step applied. Changes nothing, so threads may do it at once. */
void kl_table_lookup(const kl_table *table, const uint64_t *keys, size_t count, float *rows);
/* Step 0 of a table of fixed size: `rows` holds weights in place of gradients. Not during a snapshot. */
kl_code kl_table_assign(kl_table *table, const kl_rows *rows, kl_error *err);
/* Applies a step; called for every step, with no rows if there are none. Keys are counted; one whose count
 * reaches admit_count gets its initial row and this gradient. A key last named in step s, admitted or not, is
 * forgotten once step s + evict_steps is applied without it. `count` and `scale` are kl_update_apply's.
 * After a failure the table can only be closed. */
kl_code kl_table_apply(kl_table *table, uint64_t step, const kl_rows *rows, const kl_optimizer *optimizer,
                       uint64_t count, float scale, kl_error *err);
/* Admitted and held. With eviction on it has to count them, at about 1 ms a million: not for every step. */
uint64_t kl_table_rows(const kl_table *table);

/* Lists the kl_table_rows admitted keys, in no order, and their rows. */
void kl_table_list(const kl_table *table, uint64_t *keys, float *rows);

#endif
