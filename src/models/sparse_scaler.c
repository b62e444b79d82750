#include "models/sparse_scaler.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLE_BATCH = 1024 };

typedef struct {
    double squares, count; /* Zeros are not counted. */
} value_sums;

static kl_code sum_sample(kl_data *data, value_sums *sums, kl_error *err) {
    kl_batch batch;
    for (uint64_t offset = 0;; offset += batch.count) {
        if (kl_data_sample(data, offset, SAMPLE_BATCH, &batch, err)) return err->code;
        if (!batch.count) return KL_OK;
        for (size_t e = 0; e < batch.starts[batch.count]; e++) {
            value_sums *at = &sums[batch.keys[e] % KL_SPARSE_SCALES];
            at->squares += (double)batch.values[e] * batch.values[e];
            at->count += batch.values[e] != 0;
        }
    }
}

kl_code kl_sparse_scaler_measure(kl_sparse_scaler *scaler, kl_data *data, kl_error *err) {
    const kl_columns *columns = kl_data_understood(data);
    scaler->used = kl_sparse_scaler_needed(columns);
    if (!scaler->used) return KL_OK;
    value_sums *sums = calloc(KL_SPARSE_SCALES, sizeof *sums),
               all = {columns->entry_squares, (double)columns->entries};
    if (!sums) return kl_fail_memory(err);
    kl_code rc = sum_sample(data, sums, err);
    for (size_t i = 0; i < KL_SPARSE_SCALES; i++) {
        const value_sums *known = sums[i].count > 0 ? &sums[i] : &all;
        float size = (float)sqrt(known->squares / known->count);
        scaler->sizes[i] = size > 0 ? size : 1;
    }
    free(sums);
    return rc;
}

kl_code kl_sparse_scaler_apply(kl_sparse_scaler *scaler, kl_batch *batch, kl_error *err) {
    size_t entries = scaler->used ? batch->starts[batch->count] : 0;
    if (!entries) return KL_OK;
    if (!kl_list_reserve(&scaler->values, entries)) return kl_fail_memory(err);
    for (size_t e = 0; e < entries; e++)
        scaler->values.at[e] = batch->values[e] / scaler->sizes[batch->keys[e] % KL_SPARSE_SCALES];
    batch->values = scaler->values.at;
    return KL_OK;
}

void kl_sparse_scaler_free(kl_sparse_scaler *scaler) { free(scaler->values.at); }
