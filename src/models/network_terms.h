/* network_terms.h: the three terms of architecture.h, for network.c. Forward, each adds to the outputs.
 * Backward, each adds to the gradients of the embeddings and factors, which are shared, and sets those that
 * are its own. */
#ifndef KL_MODELS_NETWORK_TERMS_H
#define KL_MODELS_NETWORK_TERMS_H

#include "models/network.h"

void kl_linear_forward(kl_network *net);
void kl_linear_backward(kl_network *net);
void kl_pairs_forward(kl_network *net);
void kl_pairs_backward(kl_network *net);
void kl_deep_forward(kl_network *net);
void kl_deep_backward(kl_network *net);

#endif
