/* column_stats.h: computes the statistics of a data set's columns. Records are added in input order, so no
 * sum depends on the number of threads. */
#ifndef KL_DATA_SCHEMA_COLUMN_STATS_H
#define KL_DATA_SCHEMA_COLUMN_STATS_H

#include "data/schema/record_encoding.h"

typedef struct kl_column_stats kl_column_stats;

/* `columns` must be the encoding's, and receive the statistics. Returns NULL if out of memory. */
kl_column_stats *kl_column_stats_open(const kl_encoding *encoding, kl_columns *columns);
bool kl_column_stats_add(kl_column_stats *stats,
                         const kl_parsed_record *record); /* Returns false if out of memory. */
/* Stores the statistics in the columns, which are untouched until now so that other threads may read them.
 * Returns false if out of memory. */
bool kl_column_stats_finish(kl_column_stats *stats);
void kl_column_stats_close(kl_column_stats *stats); /* accepts NULL */

#endif
