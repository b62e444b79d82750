/* encode_row.h: checks a row's cells against the columns, and encodes them as a record. */
#ifndef KL_DATA_SCHEMA_ENCODE_ROW_H
#define KL_DATA_SCHEMA_ENCODE_ROW_H

#include "data/schema/record_encoding.h"

/* The place among the encoding's columns of a cell's column, or -1. */
int32_t kl_encoding_column(const kl_encoding *encoding, const kl_source *source, const kl_row *row,
                           uint32_t column);

/* One thread's. Zeroed is ready; the owner frees `scratch`. */
typedef struct {
    kl_buf scratch;
    kl_text spelling; /* of the last record's label, until the next; empty in a scan */
    bool misfit;  /* the last row was rejected, and might not have been if the columns were of other kinds */
    bool unknown; /* it was, for a column that the encoding lacks */
} kl_encoder;

/* Appends a good row's record to `out`, or rejects the row and gives false. */
bool kl_encode(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
               kl_buf *out);
/* A cell as the category that it names, in one spelling. It may lie in `scratch`. */
kl_text kl_category_of(const kl_cell *cell, kl_mark mark, kl_buf *scratch);

#endif
