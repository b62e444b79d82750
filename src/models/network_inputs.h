/* network_inputs.h: gives a network a batch of records, in the same way for training and for predicting. */
#ifndef KL_MODELS_NETWORK_INPUTS_H
#define KL_MODELS_NETWORK_INPUTS_H

#include "data/schema/features.h"
#include "models/network_tensors.h"
#include "models/sparse_scaler.h"

/* Afterwards the keys to look up are those of net->batch, which borrows from all three sources. */
static inline kl_code kl_network_set_inputs(kl_network *net, kl_features *features,
                                            kl_sparse_scaler *sparse_scaler, const kl_batch *records,
                                            kl_error *err) {
    kl_batch batch = *records;
    if (kl_sparse_scaler_apply(sparse_scaler, &batch, err) || kl_features_entries(features, &batch, err) ||
        kl_network_begin(net, &batch, err))
        return err->code;
    kl_features_numbers(features, &batch, net->numbers);
    return KL_OK;
}

#endif
