/* metrics.h: how well a finished model does on labelled records, in the label's own units. */
#ifndef KL_MODELS_METRICS_H
#define KL_MODELS_METRICS_H

#include "models/auc.h"
#include "models/loss.h"

/* Set the objective, and zero the rest. */
typedef struct {
    kl_loss objective;
    /* These are sums over the records, each weighted as in kl_loss_compute. The last is the loss of the best
     * constant for the training data. */
    double records, correct, loss, constant_loss;
    kl_auc auc;
} kl_model_metrics;

/* Adds a batch and its outputs. `scratch` must be as large as `outputs`. */
kl_code kl_model_metrics_add(kl_model_metrics *metrics, const kl_batch *batch, const float *outputs,
                             float *scratch, kl_error *err);
/* Adds the batch to the constant's loss. It overwrites `outputs` too. */
void kl_model_metrics_add_constant(kl_model_metrics *metrics, const kl_columns *training,
                                   const kl_batch *batch, float *outputs, float *scratch);
/* A regression has "mse". A classifier has "accuracy", "logloss" and, with two classes that have both
 * occurred, "auc". The constant's loss is "constant_mse" or "constant_logloss". A value that is not finite is
 * null. The caller owns the result, which is NULL if out of memory. */
json_t *kl_model_metrics_to_json(kl_model_metrics *metrics);
void kl_model_metrics_free(kl_model_metrics *metrics);

#endif
