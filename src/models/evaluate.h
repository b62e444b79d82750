/* evaluate.h: a model's metrics on its training, validation and test data. */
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

/* The records from `first` up to `end`, or to the last, as one of dataset.h's readers counts them. Zeroed is
 * empty. */
typedef struct {
    kl_data *data;
    kl_code (*read)(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
    uint64_t first, end;
} kl_record_range;

/* Adds the records to `metrics`. */
kl_code kl_evaluate(const kl_evaluated_model *model, kl_record_range records, kl_model_metrics *metrics,
                    kl_error *err);
/* Sets "train" in `result` from a finished model, and "valid" and "test" unless they are empty. With two
 * classes, it also sets "curves" of the test data, which has "roc" and "calibration". KL_EFAILED if training
 * has diverged. */
kl_code kl_evaluate_model(kl_data *data, kl_record_range valid, kl_record_range test, const char *model_path,
                          const kl_log *log, json_t *result, kl_error *err);

#endif
