/* predictor.h: a finished built-in model, from its file alone. One thread at a time per predictor. */
#ifndef KL_MODELS_PREDICTOR_H
#define KL_MODELS_PREDICTOR_H

#include "base/thread_pool.h"
#include "data/schema/features.h"
#include "kilter/model.h"
#include "models/loss.h"
#include "models/network_tensors.h"
#include "models/sparse_scaler.h"

/* A built-in model's metadata has these names. */
#define KL_MODEL_KEY "kilter.model"
#define KL_COLUMNS_KEY "kilter.columns"
#define KL_FEATURES_KEY "kilter.features"

/* Changes whenever the same weights and columns would predict something else. A model whose columns imply its
 * features is still of version 1. */
enum { KL_BUILT_IN_VERSION = 2 };

/* It must not be moved once open. */
typedef struct {
    kl_model *file;
    kl_columns columns;
    kl_loss objective;
    kl_features features;
    kl_sparse_scaler sparse_scaler;
    kl_network network;
    kl_thread_pool *thread_pool; /* It shares out lookups, and may be NULL. */
} kl_predictor;

/* Adds to the job's metadata everything besides the weights that kl_predictor_open needs. */
kl_code kl_predictor_declare(kl_client *client, const kl_architecture *arch, const kl_loss *objective,
                             const kl_features *features, kl_error *err);

/* `path` is the model file or its job folder. Close it also after a failure. */
kl_code kl_predictor_open(kl_predictor *predictor, const char *path, kl_error *err);
void kl_predictor_close(kl_predictor *predictor);
/* Returns how many records to predict at once. Wide records get smaller batches, to bound memory. */
uint32_t kl_prediction_batch_size(const kl_architecture *arch, const kl_columns *columns);
/* Sets predictor->network.outputs for a batch that was read by predictor->columns. */
kl_code kl_predictor_run(kl_predictor *predictor, const kl_batch *batch, kl_error *err);

#endif
