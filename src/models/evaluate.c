#include "models/evaluate.h"

#include "models/predictor.h"

typedef kl_code batch_reader(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);

static kl_code add_batches(const kl_evaluated_model *model, batch_reader *next, kl_data *data,
                           kl_model_metrics *metrics, kl_error *err) {
    const kl_network *net = model->network;
    kl_batch batch;
    for (uint64_t offset = 0;; offset += batch.count) {
        if (next(data, offset, kl_prediction_batch_size(&net->arch, model->columns), &batch, err))
            return err->code;
        if (!batch.count) return KL_OK;
        if (model->run(model->context, &batch, err) ||
            kl_model_metrics_add(metrics, &batch, net->outputs, net->output_gradients, err))
            return err->code;
    }
}

kl_code kl_evaluate_test(const kl_evaluated_model *model, kl_data *test, kl_model_metrics *metrics,
                         kl_error *err) {
    return add_batches(model, kl_data_read, test, metrics, err) ? kl_wrap(err, "--test") : KL_OK;
}

/* Detects divergence by comparing the model with the best constant prediction, from which it started. A model
 * that is merely undertrained stays near that. The margin is for a label that hardly varies, where a harmless
 * error can be many times the constant's. */
static kl_code check_convergence(const kl_model_metrics *train, const kl_columns *columns, const kl_log *log,
                                 kl_error *err) {
    const kl_loss *objective = &train->objective;
    const char *name = objective->classes ? "log loss" : "mean squared error";
    double error = train->loss / (double)train->records, constant = kl_loss_baseline(objective, columns);
    double margin = objective->classes ? 0.1 : objective->scale * objective->scale;
    if (!(error <= 2 * constant + margin))
        return kl_fail(err, KL_EFAILED, 0,
                       "training has diverged: its %s is %.4g, and a constant prediction's is %.4g; train "
                       "again in a new folder with a lower --lr",
                       name, error, constant);
    if (constant > 0 && error > 1.1 * constant)
        kl_logf(log,
                "warning: the model's %s, %.4g, is worse than a constant prediction's %.4g; try a lower --lr",
                name, error, constant);
    return KL_OK;
}

static kl_code publish(json_t *result, const char *name, kl_model_metrics *metrics, kl_error *err) {
    return json_object_set_new(result, name, kl_model_metrics_to_json(metrics)) ? kl_fail_memory(err) : KL_OK;
}

static kl_code predict(void *predictor, const kl_batch *batch, kl_error *err) {
    return kl_predictor_run(predictor, batch, err);
}

kl_code kl_evaluate_model(kl_data *data, kl_data *test_data, const char *model_path, const kl_log *log,
                          json_t *result, kl_error *err) {
    kl_predictor predictor;
    bool failed = kl_predictor_open(&predictor, model_path, err);
    kl_evaluated_model model = {&predictor.columns, &predictor.network, predict, &predictor};
    kl_model_metrics train = {.objective = predictor.objective}, test = train;
    failed = failed || add_batches(&model, kl_data_sample, data, &train, err) ||
             publish(result, "train", &train, err) ||
             check_convergence(&train, kl_data_understood(data), log, err);
    if (test_data)
        failed =
            failed || kl_evaluate_test(&model, test_data, &test, err) || publish(result, "test", &test, err);
    if (!failed &&
        json_object_set_new(result, "skipped_records", json_integer((json_int_t)kl_data_skipped(data))))
        failed = kl_fail_memory(err);
    kl_model_metrics_free(&train);
    kl_model_metrics_free(&test);
    kl_predictor_close(&predictor);
    return failed ? err->code : KL_OK;
}
