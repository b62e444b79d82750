#include "models/sparse_scaler.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLE_BATCH = 1024 };

typedef struct {
    double squares, count; /* of the values other than 0 */
} value_counts;

static kl_code tally_sample(kl_data *data, value_counts *tallies, kl_error *err) {
    kl_batch batch;
    for (uint64_t offset = 0;; offset += batch.count) {
        if (kl_data_sample(data, offset, SAMPLE_BATCH, &batch, err)) return err->code;
        if (!batch.count) return KL_OK;
        for (size_t e = 0; e < batch.starts[batch.count]; e++) {
            value_counts *at = &tallies[batch.keys[e] % KL_SPARSE_SCALER];
            at->squares += (double)batch.values[e] * batch.values[e];
            at->count += batch.values[e] != 0;
        }
    }
}

kl_code kl_sparse_scaler_measure(kl_sparse_scaler *units, kl_data *data, kl_error *err) {
    const kl_columns *columns = kl_data_understood(data);
    units->used = kl_sparse_scaler_needed(columns);
    if (!units->used) return KL_OK;
    value_counts *tallies = calloc(KL_SPARSE_SCALER, sizeof *tallies),
                 all = {columns->entry_squares, (double)columns->entries};
    if (!tallies) return kl_fail_memory(err);
    kl_code rc = tally_sample(data, tallies, err);
    for (size_t i = 0; i < KL_SPARSE_SCALER; i++) {
        const value_counts *known = tallies[i].count > 0 ? &tallies[i] : &all;
        float size = (float)sqrt(known->squares / known->count);
        units->sizes[i] = size > 0 ? size : 1;
    }
    free(tallies);
    return rc;
}

kl_code kl_sparse_scaler_apply(kl_sparse_scaler *units, kl_batch *batch, kl_error *err) {
    size_t entries = units->used ? batch->starts[batch->count] : 0;
    if (!entries) return KL_OK;
    if (!kl_list_reserve(&units->values, entries)) return kl_fail_memory(err);
    for (size_t e = 0; e < entries; e++)
        units->values.at[e] = batch->values[e] / units->sizes[batch->keys[e] % KL_SPARSE_SCALER];
    batch->values = units->values.at;
    return KL_OK;
}

void kl_sparse_scaler_free(kl_sparse_scaler *units) { free(units->values.at); }
