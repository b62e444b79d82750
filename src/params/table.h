/* table.h: one shard of an embedding table, whose rows have their optimizer state. Only one thread at a time
 * may use a table.
 *
 * What these functions show of a table depends only on the commits applied to it. It never depends on
 * lookups, on when snapshots were taken, or on whether the table was loaded from them. */
#ifndef KL_PARAMS_TABLE_H
#define KL_PARAMS_TABLE_H

#include "params/sparse_rows.h"
#include "params/table_memory.h"
#include "params/table_snapshot.h"

enum { KL_TABLE_FIND_BYTES = 128 }; /* Finding a key reads about this much memory. */

/* The caller owns *out. `budget` must outlive it. An empty table takes little memory. */
kl_code kl_table_open(const kl_table_shape *shape, kl_budget *budget, kl_table **out, kl_error *err);
void kl_table_close(kl_table *table); /* accepts NULL */

/* Fills `rows` ([count, width]) as of the last step applied. It changes nothing, so several threads may call
 * it at once. */
void kl_table_lookup(const kl_table *table, const uint64_t *keys, size_t count, float *rows);
/* Applies step 0 of a fixed-size table, in which `rows` has weights in place of gradients. No snapshot may be
 * open. */
kl_code kl_table_assign(kl_table *table, const kl_rows *rows, kl_error *err);
/* Moves a restored table's keys, with their ages and admission counts, into an empty one of the same width,
 * budget and step. Without `with_state` the optimizer starts afresh. `parent` can then only be closed. */
kl_code kl_table_inherit(kl_table *table, kl_table *parent, bool with_state, kl_error *err);
/* Adds a row that was trained elsewhere, before any step. `weights` may have any alignment. */
kl_code kl_table_adopt_row(kl_table *table, uint64_t key, const void *weights, kl_error *err);
/* Applies a step. Call it for every step, even one with no rows. A key gets its initial row, and this
 * gradient, once it has been seen `admit_count` times, not counting repeated records. A key that was last
 * seen in step s, admitted or not, is evicted once step s + `evict_steps` is applied without it. `count` and
 * `scale` are as in kl_update_apply. After a failure the table can only be closed. */
kl_code kl_table_apply(kl_table *table, uint64_t step, const kl_rows *rows, const kl_optimizer *optimizer,
                       uint64_t count, float scale, kl_error *err);
/* Returns the number of rows. With eviction on, it has to count them, at about 1 ms a million, so do not call
 * it in every step. */
uint64_t kl_table_rows(const kl_table *table);

/* Lists the kl_table_rows admitted keys, in no order, and their rows. */
void kl_table_list(const kl_table *table, uint64_t *keys, float *rows);

#endif
