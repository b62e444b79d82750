#include "models/batch_predictor.h"

#include <stdlib.h>

#include "base/system_info.h"

kl_code kl_batch_predictor_open(kl_batch_predictor *predictor, const char *path, kl_error *err) {
    *predictor = (kl_batch_predictor){.pool = kl_thread_pool_new(kl_usable_cores())};
    if (kl_predictor_open(path, &predictor->model, err)) return kl_error_code(err);
    const kl_predictor *model = predictor->model;
    predictor->batch_size = KL_MAX_THREADS * kl_prediction_batch_size(&model->network.arch, &model->columns);
    return KL_OK;
}

void kl_batch_predictor_close(kl_batch_predictor *predictor) {
    kl_thread_pool_free(predictor->pool);
    kl_predictor_close(predictor->model);
    free(predictor->outputs.at);
    free(predictor->scratch.at);
    free(predictor->spare.at);
}

kl_code kl_batch_predictor_run(kl_batch_predictor *predictor, const kl_batch *batch, kl_error *err) {
    size_t count = (size_t)batch->count * predictor->model->network.arch.outputs;
    if (!kl_list_reserve(&predictor->outputs, count) || !kl_list_reserve(&predictor->scratch, count) ||
        !kl_list_reserve(&predictor->spare, count))
        return kl_fail_memory(err);
    return kl_predictor_run(predictor->model, batch, predictor->pool, predictor->outputs.at, err);
}

kl_code kl_batch_predictor_measure(kl_batch_predictor *p, const kl_batch *batch, kl_model_metrics *metrics,
                                   kl_error *err) {
    if (kl_batch_predictor_run(p, batch, err)) return err->code;
    kl_model_metrics_add_constant(metrics, &p->model->columns, batch, p->spare.at, p->scratch.at);
    return kl_model_metrics_add(metrics, batch, p->outputs.at, p->scratch.at, err);
}
