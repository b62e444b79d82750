/* stats.h: the metrics of a data set's columns. Records are added in input order, so no sum depends on
 * threads. */
#ifndef KL_DATA_SCHEMA_COLUMN_STATS_H
#define KL_DATA_SCHEMA_COLUMN_STATS_H

#include "data/schema/record_encoding.h"

typedef struct kl_column_stats kl_column_stats;

/* `columns` are the encoding's, and get the metrics. NULL if out of memory. */
kl_column_stats *kl_column_stats_open(const kl_encoding *encoding, kl_columns *columns);
bool kl_column_stats_add(kl_column_stats *stats,
                         const kl_parsed_record *record); /* these give false if out of memory */
/* Until then it leaves the columns alone, so other threads may read them. */
bool kl_column_stats_finish(kl_column_stats *stats);
void kl_column_stats_close(kl_column_stats *stats); /* accepts NULL */

#endif
