/* encode_columns.h: encodes many rows of a columnar block at once, a column at a time. The records are those
 * that kl_encode gives, but what depends on the column is decided once, and the loops are short. */
#ifndef KL_DATA_SCHEMA_ENCODE_COLUMNS_H
#define KL_DATA_SCHEMA_ENCODE_COLUMNS_H

#include "data/schema/encode_row.h"

enum { KL_BATCH_RECORDS = 64 }; /* So many usual records fit in a CPU's first cache. */

/* Each thread has its own. Zeroed is ready, and the owner frees it. */
typedef struct {
    size_t count;
    kl_buf records; /* Each is as long as the encoding's blank. */
    kl_buf spellings;
    size_t spelling_ends[KL_BATCH_RECORDS + 1]; /* The first is 0, and one follows for each record's label. */
    KL_LIST(uint32_t) offsets;
} kl_record_batch;

/* Encodes the block's next rows, and moves past them. It returns false, with the block as it was, at the end,
 * and if the rows need kl_encode: one is bad, or has a list, or the format is not columnar. `row` is scratch.
 */
bool kl_encode_columns(const kl_encoding *encoding, kl_encoder *encoder, kl_input_block *block, kl_row *row,
                       kl_record_batch *batch);
void kl_record_batch_free(kl_record_batch *batch);

#endif
