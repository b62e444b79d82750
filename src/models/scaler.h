/* scaler.h: turns a file's numbers into a network's numeric features.
 *
 * Each is standardised by the training data's mean and deviation, and a missing one becomes the mean. Pixels
 * share one deviation, so that a nearly constant one is not blown up. After them comes a feature for each
 * number that was ever missing in training: 1 where it is, else 0. */
#ifndef KL_MODELS_SCALER_H
#define KL_MODELS_SCALER_H

#include "data/schema/columns.h"
#include "kilter/data.h"

typedef struct {
    uint32_t width;           /* The count of the file's numbers in a record. */
    double *centres, *scales; /* [width] */
    KL_LIST(uint32_t) flagged;
} kl_scaler;

/* Returns the number of features that the scaler makes. */
uint32_t kl_scaler_features(const kl_columns *columns);

kl_code kl_scaler_open(kl_scaler *scaler, const kl_columns *columns, kl_error *err); /* close it either way */
void kl_scaler_close(kl_scaler *scaler); /* accepts a zeroed one */
/* Fills features ([batch->count, kl_scaler_features]). */
void kl_scaler_apply(const kl_scaler *scaler, const kl_batch *batch, float *features);

#endif
