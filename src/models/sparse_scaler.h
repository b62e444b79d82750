/* scaler.h: the size of each libsvm feature's values, by which its row is divided.
 *
 * An optimizer moves all rows about equally far, so one feature in the thousands would drown another near 1.
 * Rows are therefore kept in units of their feature's root mean square. Nothing is shifted or clipped: the
 * model is the same function of the values. Indices that are equal modulo KL_SPARSE_SCALES share a unit, so
 * any number of them fit. */
#ifndef KL_MODELS_SPARSE_SCALER_H
#define KL_MODELS_SPARSE_SCALER_H

#include "data/dataset/dataset.h"

#define KL_SPARSE_SCALER_TENSOR "features.units"

enum { KL_SPARSE_SCALES = 4096 };

/* Zeroed, it changes nothing. */
typedef struct {
    bool used;
    float sizes[KL_SPARSE_SCALES];
    KL_LIST(float) values; /* of the last batch */
} kl_sparse_scaler;

/* Categories, and libsvm files of ones, need none. */
static inline bool kl_sparse_scaler_needed(const kl_columns *columns) {
    return columns->entry_squares != (double)columns->entries;
}

/* From the data's fixed sample, if it needs them. */
kl_code kl_sparse_scaler_measure(kl_sparse_scaler *scaler, kl_data *data, kl_error *err);
/* Points batch->values at the values in their units, which are borrowed until the next call. */
kl_code kl_sparse_scaler_apply(kl_sparse_scaler *scaler, kl_batch *batch, kl_error *err);
void kl_sparse_scaler_free(kl_sparse_scaler *scaler);

#endif
