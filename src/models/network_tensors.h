/* network_tensors.h: a built-in model's dense weights, and the memory for one batch's activations and
 * gradients. forward_backward.h computes with them. One thread at a time per network. */
#ifndef KL_MODELS_NETWORK_TENSORS_H
#define KL_MODELS_NETWORK_TENSORS_H

#include "base/thread_pool.h"
#include "base/util.h"
#include "kilter/data.h"
#include "models/architecture.h"

enum { KL_MAX_WEIGHTS = 2 * KL_MAX_LAYERS + 5 };

/* A dense tensor: a bias is [rows], any other [rows, columns]. */
typedef struct {
    char name[32];
    bool bias;
    uint32_t rows, columns;
    float *values, *gradient;
} kl_weights;

/* A layer of the deep term. The last is the output layer, which has no bias or activations of its own. */
typedef struct {
    kl_weights *weight, *bias;
    float *activations, *gradients; /* [count, weight->rows] */
} kl_layer;

/* It points into itself, so it must not be moved once open. */
typedef struct {
    kl_architecture arch;
    kl_weights weights[KL_MAX_WEIGHTS];
    uint32_t weight_count;
    /* These point into `weights`, and are NULL where the model has no such tensor. */
    kl_weights *bias;    /* [outputs] */
    kl_weights *linear;  /* [outputs, numbers] */
    kl_weights *factors; /* [numbers, dim] */
    kl_weights *mix;     /* [outputs, dim]: with several outputs, how each weighs the factors' products */
    kl_layer layers[KL_MAX_LAYERS + 1];
    kl_thread_pool *thread_pool; /* If set, it shares out the products, and is freed with the network. */

    /* These belong to the current batch. The arrays lie in `scratch`. */
    kl_batch batch;
    size_t entries;
    float *numbers;                    /* [count, arch.numbers] */
    float *rows, *row_gradients;       /* [entries, kl_row_width] */
    float *outputs, *output_gradients; /* [count, arch.outputs] */
    /* [count, dim]: the sum of a record's factors, each times its value */
    float *sums;
    float *products, *product_gradients; /* [count, dim]: the sum of the products of all pairs of factors */
    float *joined;                       /* [count, numbers + fields * dim]: the first layer's input */
    float *embedding_gradients;          /* [count, fields * dim] */
    KL_LIST(float) scratch;
} kl_network;

/* All weights start at 0. KL_EINVAL if there would be too many. Close it also after a failure. */
kl_code kl_network_open(kl_network *net, const kl_architecture *arch, kl_error *err);
void kl_network_close(kl_network *net); /* accepts a zeroed one */
static inline size_t kl_weights_count(const kl_weights *weights) {
    return (size_t)weights->rows * weights->columns;
}

/* Draws the initial weights, but for the biases. Factors are uniform in +-factor_scale. */
void kl_network_randomise(kl_network *net, uint64_t seed, float factor_scale);

/* Borrows the batch's arrays. It allocates only for a batch larger than those before. */
kl_code kl_network_begin(kl_network *net, const kl_batch *batch, kl_error *err);

#endif
