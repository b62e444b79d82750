#include "models/metrics.h"

#include <math.h>

#include "models/dense_layer.h"

kl_code kl_model_metrics_add(kl_model_metrics *metrics, const kl_batch *batch, const float *outputs,
                             float *scratch, kl_error *err) {
    const kl_loss *objective = &metrics->objective;
    metrics->loss += kl_loss_compute(objective, batch, outputs, scratch) * batch->count;
    for (size_t r = 0; r < batch->count; r++) {
        double weight = batch->weights ? batch->weights[r] / objective->mean_weight : 1;
        metrics->records += weight;
        if (!objective->classes) continue;
        if (kl_loss_class(objective, outputs + r * kl_loss_outputs(objective)) == (uint32_t)batch->classes[r])
            metrics->correct += weight;
        if (objective->classes == 2 && !kl_auc_add(&metrics->auc, outputs[r], batch->classes[r] == 1, weight))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

void kl_model_metrics_add_constant(kl_model_metrics *metrics, const kl_columns *training,
                                   const kl_batch *batch, float *outputs, float *scratch) {
    kl_loss_baseline_outputs(&metrics->objective, training, scratch);
    kl_repeat_row(outputs, scratch, batch->count, kl_loss_outputs(&metrics->objective));
    metrics->constant_loss += kl_loss_compute(&metrics->objective, batch, outputs, scratch) * batch->count;
}

static json_t *metric(double value) { return isfinite(value) ? json_real(value) : json_null(); }

json_t *kl_model_metrics_to_json(kl_model_metrics *metrics) {
    double records = metrics->records, auc = kl_auc_value(&metrics->auc);
    if (auc < 0) return NULL;
    json_t *loss = metric(metrics->loss / records), *constant = metric(metrics->constant_loss / records);
    if (!metrics->objective.classes) return json_pack("{so so}", "mse", loss, "constant_mse", constant);
    return json_pack("{so so* so so}", "accuracy", metric(metrics->correct / records), "auc",
                     isnan(auc) ? NULL : json_real(auc), "logloss", loss, "constant_logloss", constant);
}

void kl_model_metrics_free(kl_model_metrics *metrics) { kl_auc_free(&metrics->auc); }
