/* forward_backward.h: a network's forward and backward passes over one batch. For each batch:
 *
 *     kl_network_begin; fill `numbers` and `rows`; kl_network_forward; read `outputs`;
 *     to train: fill `output_gradients`; kl_network_backward; read the gradients
 *
 * Forward, each of the three terms of architecture.h adds to the outputs. Backward, each adds to the
 * gradients of the embeddings and factors, which the terms share, and sets those of its own weights. */
#ifndef KL_MODELS_FORWARD_BACKWARD_H
#define KL_MODELS_FORWARD_BACKWARD_H

#include "models/network_tensors.h"

void kl_network_forward(kl_network *net);
/* Sets every gradient. They include that of a penalty: embedding_l2 / 2 times the mean, over the records, of
 * the squares of the embeddings and factors that each uses, times their values. */
void kl_network_backward(kl_network *net, float embedding_l2);

#endif
