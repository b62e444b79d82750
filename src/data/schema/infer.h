/* infer.h: finds a data set's columns and their kinds. */
#ifndef KL_DATA_SCHEMA_INFER_H
#define KL_DATA_SCHEMA_INFER_H

#include "data/formats/input.h"
#include "data/schema/columns.h"

/* Zeroed is empty. */
typedef struct {
    kl_columns columns; /* with names, kinds and places, but no metrics yet */
    uint64_t rows;      /* that were looked at */
    bool complete;      /* they were all there are */
    kl_buf remarks;     /* lines about categories that may be slips */
} kl_inference;

/* By the first rows, and no fewer than `least_rows`. Bad rows are passed over. The caller frees the columns
 * and remarks, also after a failure. */
kl_code kl_infer(const kl_input *input, const kl_data_options *options, uint64_t least_rows,
                 kl_inference *out, kl_error *err);

#endif
