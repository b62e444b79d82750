/* encode_row.h: checks a row's cells against the columns, and encodes them as a record. */
#ifndef KL_DATA_SCHEMA_ENCODE_ROW_H
#define KL_DATA_SCHEMA_ENCODE_ROW_H

#include "data/schema/record_encoding.h"

/* Returns the index, among the encoding's columns, of a cell's column, or -1. */
int32_t kl_encoding_column(const kl_encoding *encoding, const kl_source *source, const kl_row *row,
                           uint32_t column);

/* Each thread has its own encoder. Zeroed is ready, and the owner frees it. */
typedef struct {
    kl_buf scratch;
    KL_LIST(uint64_t) keys; /* Those of the list or text that is being encoded. */
    /* The last record's label as written. It is valid until the next, and empty in a scan. */
    kl_text spelling;
    bool misfit;  /* The last row was rejected, but might fit columns of other kinds. */
    bool unknown; /* The last row was rejected for a column that the encoding lacks. */
} kl_encoder;

/* Appends a good row's record to `out`, or rejects the row and gives false. */
bool kl_encode(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
               kl_buf *out);
void kl_encoder_free(kl_encoder *encoder);

#endif
