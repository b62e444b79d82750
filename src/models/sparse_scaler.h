/* sparse_scaler.h: divides each libsvm feature's values by their root mean square.
 *
 * An optimizer moves all rows about equally far, so a feature in the thousands would otherwise drown one near
 * 1. Nothing is shifted or clipped, so the model can express the same functions. Indices that are equal
 * modulo KL_SPARSE_SCALES share a scale, so any number of them fit. */
#ifndef KL_MODELS_SPARSE_SCALER_H
#define KL_MODELS_SPARSE_SCALER_H

#include "data/dataset/dataset.h"

#define KL_SPARSE_SCALER_TENSOR "features.units"

enum { KL_SPARSE_SCALES = 4096 };

/* Zeroed, it changes nothing. */
typedef struct {
    bool used;
    float sizes[KL_SPARSE_SCALES];
    KL_LIST(float) values; /* The scaled values of the last batch. */
} kl_sparse_scaler;

/* Categories and libsvm files of ones need no scaling. */
static inline bool kl_sparse_scaler_needed(const kl_columns *columns) {
    return columns->entry_squares != (double)columns->entries;
}

/* Measures the scales on the data's fixed sample, if the data needs scaling. */
kl_code kl_sparse_scaler_measure(kl_sparse_scaler *scaler, kl_data *data, kl_error *err);
/* Points batch->values at the scaled values, which are borrowed until the next call. */
kl_code kl_sparse_scaler_apply(kl_sparse_scaler *scaler, kl_batch *batch, kl_error *err);
void kl_sparse_scaler_free(kl_sparse_scaler *scaler);

#endif
