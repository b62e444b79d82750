/* learner.h: a network in training: its forward and backward passes over a batch as the data gives it. The
 * table's rows may be on the servers or in this process. */
#ifndef KL_MODELS_LEARNER_H
#define KL_MODELS_LEARNER_H

#include "models/hyperparams.h"
#include "models/network_tensors.h"
#include "models/sparse_scaler.h"

/* Everything but the network is borrowed. It must not be moved once open. */
typedef struct {
    kl_hyperparams *params;
    kl_features *features;
    kl_sparse_scaler *sparse_scaler;
    /* Fills `rows` for `count` keys. */
    kl_code (*look_up)(void *table, const uint64_t *keys, size_t count, float *rows, kl_error *err);
    void *table;
    kl_network network;
} kl_learner;

/* Opens the network with its initial weights, which predict about the best constant. The caller closes the
 * network, also after a failure. */
kl_code kl_learner_open(kl_learner *learner, const kl_columns *columns, kl_error *err);
/* Returns the optimizer group of one of the network's tensors. */
uint32_t kl_learner_group(const kl_learner *learner, const kl_weights *weights);
/* Sets the network's outputs. `learner` is a kl_learner, as kl_evaluated_model passes it. */
kl_code kl_learner_forward(void *learner, const kl_batch *batch, kl_error *err);
/* Sets the network's gradients, and *loss to the batch's mean loss. The row gradients belong to the keys of
 * network.batch. */
kl_code kl_learner_train(kl_learner *learner, const kl_batch *batch, double *loss, kl_error *err);

#endif
