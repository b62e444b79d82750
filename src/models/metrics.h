/* metrics.h: how well a finished model does on labelled records, in the label's own units. */
#ifndef KL_MODELS_METRICS_H
#define KL_MODELS_METRICS_H

#include "models/auc.h"
#include "models/loss.h"

/* Zeroed, but for its target, it is empty. */
typedef struct {
    kl_loss objective;
    uint64_t records, correct;
    double loss; /* summed over the records */
    kl_auc auc;
} kl_model_metrics;

/* Adds a batch with its outputs. `scratch` has room for as many floats as they. */
kl_code kl_model_metrics_add(kl_model_metrics *metrics, const kl_batch *batch, const float *outputs,
                             float *scratch, kl_error *err);
/* "mse"; or "accuracy", "logloss" and, if both of two classes have come, "auc". A figure that is not finite
 * is null. The caller owns the result; NULL if out of memory. */
json_t *kl_model_metrics_to_json(kl_model_metrics *metrics);
void kl_model_metrics_free(kl_model_metrics *metrics);

#endif
