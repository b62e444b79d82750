/* batch.h: gathers encoded records into the arrays of a kl_batch. */
#ifndef KL_DATA_DATASET_BATCH_H
#define KL_DATA_DATASET_BATCH_H

#include "data/schema/record_encoding.h"
#include "kilter/data.h"

/* Builds batches from records. Zeroed is empty. */
typedef struct {
    kl_buf dense, starts, keys, values, fields, labels, classes, weights;
    uint32_t count;
} kl_batcher;

void kl_batcher_clear(kl_batcher *batcher);
void kl_batcher_add(kl_batcher *batcher, const kl_encoding *encoding, kl_text record);
kl_code kl_batcher_finish(kl_batcher *batcher, const kl_encoding *encoding, kl_batch *out, kl_error *err);
void kl_batcher_free(kl_batcher *batcher);

#endif
