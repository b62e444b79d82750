/* evaluate.h: a model's metrics on its training and test data. */
#ifndef KL_MODELS_EVALUATE_H
#define KL_MODELS_EVALUATE_H

#include "data/dataset/dataset.h"
#include "models/metrics.h"
#include "models/network_tensors.h"

/* A finished model, or one in training. `run` sets the network's outputs for a batch. */
typedef struct {
    const kl_columns *columns;
    kl_network *network;
    kl_code (*run)(void *context, const kl_batch *batch, kl_error *err);
    void *context;
} kl_evaluated_model;

/* Adds all the test data to `metrics`. */
kl_code kl_evaluate_test(const kl_evaluated_model *model, kl_data *test, kl_model_metrics *metrics,
                         kl_error *err);
/* Sets "train" and "test" in `result` from a finished model. KL_EFAILED if training has diverged. `test_data`
 * may be NULL. */
kl_code kl_evaluate_model(kl_data *data, kl_data *test_data, const char *model_path, const kl_log *log,
                          json_t *result, kl_error *err);

#endif
