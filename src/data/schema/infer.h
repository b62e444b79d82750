/* infer.h: finds a data set's columns and their kinds. */
#ifndef KL_DATA_SCHEMA_INFER_H
#define KL_DATA_SCHEMA_INFER_H

#include "data/formats/input.h"
#include "data/schema/columns.h"

/* Zeroed is empty. */
typedef struct {
    kl_columns columns; /* They have names, kinds and positions, but no statistics yet. */
    uint64_t rows;      /* The number of rows examined. */
    bool complete;      /* Every row of the input was examined. */
    kl_buf remarks;     /* Warnings about categories that may be typing errors. */
} kl_inference;

/* Infers the columns from the first rows, and from at least `least_rows` if there are that many. Bad rows are
 * skipped. The caller frees the columns and remarks, also after a failure. */
kl_code kl_infer(const kl_input *input, const kl_data_options *options, uint64_t least_rows,
                 kl_inference *out, kl_error *err);

#endif
