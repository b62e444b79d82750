#include "models/evaluate.h"

#include "base/json.h"
#include "models/batch_predictor.h"
#include "models/curves.h"

kl_code kl_evaluate(const kl_evaluated_model *model, kl_record_range records, kl_model_metrics *metrics,
                    kl_error *err) {
    const kl_network *net = model->network;
    uint32_t batch_size = kl_prediction_batch_size(&net->arch, model->columns);
    kl_batch batch;
    for (uint64_t offset = records.first; offset < records.end; offset += batch.count) {
        if (records.read(records.data, offset, (uint32_t)KL_MIN(batch_size, records.end - offset), &batch,
                         err))
            return err->code;
        if (!batch.count) break;
        if (model->run(model->context, &batch, err) ||
            kl_model_metrics_add(metrics, &batch, net->outputs, net->output_gradients, err))
            return err->code;
        kl_model_metrics_add_constant(metrics, model->columns, &batch, net->outputs, net->output_gradients);
    }
    return KL_OK;
}

/* Detects divergence by comparing the model with the best constant prediction, from which it started. A model
 * that is merely undertrained stays near that. The margin is for a label that hardly varies, where a harmless
 * error can be many times the constant's. A model with a parent did not start from that constant, and its
 * data may have one class only, so it is held to no more than an even guess. */
static kl_code check_convergence(const kl_model_metrics *train, bool has_parent, const kl_log *log,
                                 kl_error *err) {
    const kl_loss *objective = &train->objective;
    const char *name = objective->classes ? "log loss" : "mean squared error";
    double error = train->loss / train->records, constant = train->constant_loss / train->records;
    double margin = objective->classes ? 0.1 : objective->scale * objective->scale;
    double start =
        has_parent && objective->classes ? fmax(constant, logf((float)objective->classes)) : constant;
    if (!(error <= 2 * start + margin))
        return kl_fail(err, KL_EFAILED, 0,
                       "training has diverged: its %s is %.4g, and a constant prediction's is %.4g; train "
                       "again in a new folder with a lower --lr",
                       name, error, constant);
    /* On data of one class the constant is all but perfect, and no rate would reach it. */
    bool nearly_perfect = has_parent && objective->classes && error < 0.01;
    if (constant > 0 && error > 1.1 * constant && !nearly_perfect)
        kl_logf(log,
                "warning: the model's %s, %.4g, is worse than a constant prediction's %.4g; try a lower --lr",
                name, error, constant);
    return KL_OK;
}

static kl_code add_records(kl_batch_predictor *p, kl_record_range records, kl_model_metrics *metrics,
                           kl_error *err) {
    kl_batch batch;
    for (uint64_t offset = records.first; offset < records.end; offset += batch.count) {
        if (records.read(records.data, offset, (uint32_t)KL_MIN(p->batch_size, records.end - offset), &batch,
                         err))
            return err->code;
        if (!batch.count) break;
        if (kl_batch_predictor_measure(p, &batch, metrics, err)) return err->code;
    }
    return KL_OK;
}

static json_t *curves_of(kl_auc *auc) {
    json_t *area = kl_json_real(kl_auc_value(auc));
    return json_pack("{so so so}", "auc", area, "roc", kl_roc_curve(auc), "calibration",
                     kl_calibration_curve(auc));
}

static kl_code measure(kl_batch_predictor *predictor, kl_record_range records, const char *name,
                       const kl_log *log, json_t *result, kl_error *err) {
    if (!records.end) return KL_OK;
    kl_model_metrics metrics = {.objective = predictor->model->objective};
    kl_code rc = add_records(predictor, records, &metrics, err);
    if (!rc && json_object_set_new(result, name, kl_model_metrics_to_json(&metrics)))
        rc = kl_fail_memory(err);
    if (!rc && !strcmp(name, "test") && metrics.objective.classes == 2 &&
        json_object_set_new(result, "curves", curves_of(&metrics.auc)))
        rc = kl_fail_memory(err);
    if (!rc && records.read == kl_data_sample)
        rc = check_convergence(&metrics, predictor->model->columns.label.inherited, log, err);
    kl_model_metrics_free(&metrics);
    return rc;
}

kl_code kl_evaluate_model(kl_data *data, kl_record_range valid, kl_record_range test, const char *model_path,
                          const kl_log *log, json_t *result, kl_error *err) {
    kl_batch_predictor predictor;
    kl_record_range train = {data, kl_data_sample, 0, KL_SAMPLE_RECORDS};
    kl_code rc = kl_batch_predictor_open(&predictor, model_path, err);
    if (!rc) rc = measure(&predictor, train, "train", log, result, err);
    if (!rc && measure(&predictor, valid, "valid", log, result, err)) rc = kl_wrap(err, "--valid");
    if (!rc && measure(&predictor, test, "test", log, result, err)) rc = kl_wrap(err, "--test");
    if (!rc &&
        json_object_set_new(result, "skipped_records", json_integer((json_int_t)kl_data_skipped(data))))
        rc = kl_fail_memory(err);
    kl_batch_predictor_close(&predictor);
    return rc;
}
