/* batch_predictor.h: runs a finished model over a data set's batches, on all the cores. One thread at a time
 * may call. */
#ifndef KL_MODELS_BATCH_PREDICTOR_H
#define KL_MODELS_BATCH_PREDICTOR_H

#include "models/metrics.h"
#include "models/predictor.h"

typedef struct {
    kl_predictor *model;
    kl_thread_pool *pool; /* It may be NULL. */
    uint32_t batch_size;  /* A batch of this many records has work for all the pool's threads. */
    /* The network's outputs for the last batch, and two arrays as large for any use. */
    KL_LIST(float) outputs, scratch, spare;
} kl_batch_predictor;

/* `path` is the model file or its job folder. Close it also after a failure. */
kl_code kl_batch_predictor_open(kl_batch_predictor *predictor, const char *path, kl_error *err);
void kl_batch_predictor_close(kl_batch_predictor *predictor);
kl_code kl_batch_predictor_run(kl_batch_predictor *predictor, const kl_batch *batch, kl_error *err);
/* Runs the model, and adds the batch to the metrics and to the constant's loss. */
kl_code kl_batch_predictor_measure(kl_batch_predictor *predictor, const kl_batch *batch,
                                   kl_model_metrics *metrics, kl_error *err);

#endif
