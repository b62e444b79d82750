/* quantiles.h: estimates the quantiles of the scalar columns from a reservoir sample of the records. Its size
 * is fixed, and which records it keeps depends only on their numbers. */
#ifndef KL_DATA_SCHEMA_QUANTILES_H
#define KL_DATA_SCHEMA_QUANTILES_H

#include "data/schema/columns.h"

/* Gives the share of the values that lie below quantile `index`. */
double kl_quantile_share(size_t index);

typedef struct {
    KL_LIST(kl_column *) columns; /* It is empty if there are too many to sample. */
    float *values;                /* [rows, columns.count] */
    uint64_t rows, seen;
    kl_rng rng;
} kl_quantile_sample;

/* Borrows the columns. The two calls that return a bool give false if out of memory. Close it either way. */
bool kl_quantile_sample_open(kl_quantile_sample *sample, kl_columns *columns);
void kl_quantile_sample_add(kl_quantile_sample *sample, const float *dense);
/* Stores the quantiles in the columns. */
bool kl_quantile_sample_finish(kl_quantile_sample *sample);
void kl_quantile_sample_close(kl_quantile_sample *sample); /* accepts a zeroed one */

#endif
