/* predictor.h: a finished built-in model, from its file alone. These calls add to kilter/predictor.h. */
#ifndef KL_MODELS_PREDICTOR_H
#define KL_MODELS_PREDICTOR_H

#include <pthread.h>

#include "base/thread_pool.h"
#include "data/schema/features.h"
#include "data/schema/record_encoding.h"
#include "kilter/model.h"
#include "kilter/predictor.h"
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

typedef struct kl_workspace kl_workspace;

/* Once it is open, only the last two fields change. */
struct kl_predictor {
    kl_model *file;
    kl_columns columns;
    kl_loss objective;
    kl_features features;
    kl_sparse_scaler sparse_scaler;
    kl_network network; /* Its weights lie in the file's mapping. */
    kl_encoding encoding;
    const uint64_t *keys; /* Those of the table, in order. */
    size_t key_count;
    char *description;

    pthread_mutex_t lock;
    kl_workspace *idle; /* The memory of finished calls, which later ones reuse. */
};

/* Adds to the job's metadata everything besides the weights that kl_predictor_open needs. */
kl_code kl_predictor_declare(kl_client *client, const kl_architecture *arch, const kl_loss *objective,
                             const kl_features *features, kl_error *err);

static inline bool kl_column_is_input(const kl_column *c) {
    return !c->absent && (kl_column_is_dense(c) || kl_column_is_field(c));
}

/* Says whether training gave the key a row of the table. */
bool kl_predictor_has_key(const kl_predictor *predictor, uint64_t key);

/* Returns how many records a network takes at once. Wide records get smaller batches, to bound memory. */
uint32_t kl_prediction_batch_size(const kl_architecture *arch, const kl_columns *columns);
/* Sets the network's outputs ([count, arch.outputs]) for a batch that was read by predictor->columns. `pool`
 * may be NULL. */
kl_code kl_predictor_run(kl_predictor *predictor, const kl_batch *batch, kl_thread_pool *pool, float *outputs,
                         kl_error *err);
/* As kl_predictor_embed, for the column with this index, which must have a field. */
kl_code kl_predictor_embed_batch(kl_predictor *predictor, const kl_batch *batch, size_t column, float *out,
                                 kl_error *err);

#endif
