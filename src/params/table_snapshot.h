/* table_snapshot.h: copies a table out while training goes on, and loads such copies. One thread at a time
 * may use a table.
 *
 * A snapshot is the table as it was when the snapshot began. It is read in blocks between steps, and a row
 * that a step is about to change is first set aside. */
#ifndef KL_PARAMS_TABLE_SNAPSHOT_H
#define KL_PARAMS_TABLE_SNAPSHOT_H

#include "base/bytes.h"
#include "base/error.h"
#include "params/table_shape.h"

/* Begins a snapshot of what has changed after step `since`, and abandons any earlier one. If `since` is
 * negative, or earlier than the step at which the table was loaded, it has the whole table and the result is
 * true. */
bool kl_table_snapshot_begin(kl_table *table, int64_t since);
/* Appends the next block, of about `limit_bytes` at most. Once the snapshot is over, it appends nothing. */
void kl_table_snapshot_read(kl_table *table, size_t limit_bytes, kl_buf *block);
/* Returns the size of the rows that are set aside. They count against the budget, and are read first. */
size_t kl_table_snapshot_backlog(const kl_table *table);
void kl_table_snapshot_abandon(kl_table *table); /* It does nothing if no snapshot is open. */
/* Only table.c calls this, before it changes or removes a slot for which kl_snapshot_needs is true. */
struct kl_table_part;
kl_code kl_snapshot_set_aside(const kl_table *table, struct kl_table_part *part, uint32_t slot,
                              kl_error *err);

/* To restore a table, load the blocks of a whole snapshot and then those of each later one. A block may have
 * any alignment, and a malformed one gives KL_ECORRUPT. After a failure the table can only be closed. */
kl_code kl_table_load(kl_table *table, const uint8_t *block, size_t size_bytes, kl_error *err);
/* Ends a restore at the step of the last snapshot. Returns false if a block came from a later step. */
bool kl_table_loaded(kl_table *table, uint64_t step);

#endif
