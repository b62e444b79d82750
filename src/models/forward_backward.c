#include "models/forward_backward.h"

#include <string.h>

#include "models/dense_layer.h"

static inline void add_scaled(float *restrict to, const float *restrict from, float scale, size_t n) {
    for (size_t i = 0; i < n; i++) to[i] += scale * from[i];
}

/* Where the embedding of a sparse entry starts, in `rows` and in `row_gradients`. */
static inline size_t embedding_at(const kl_network *net, size_t entry) {
    return (entry + 1) * kl_row_width(&net->arch) - net->arch.dim;
}

/* Record r has the sparse entries from first_entry(r) up to first_entry(r + 1). */
static inline size_t first_entry(const kl_network *net, size_t record) {
    return net->entries ? net->batch.starts[record] : 0;
}

static void linear_forward(kl_network *net) {
    size_t count = net->batch.count, outputs = net->arch.outputs, width = kl_row_width(&net->arch);
    if (net->linear) kl_layer_apply(net, net->outputs, net->numbers, net->linear);
    for (size_t r = 0; net->entries && r < count; r++) {
        for (size_t c = 0; c < outputs; c++) {
            float sum = 0;
            for (size_t e = net->batch.starts[r]; e < net->batch.starts[r + 1]; e++)
                sum += net->batch.values[e] * net->rows[e * width + c];
            net->outputs[r * outputs + c] += sum;
        }
    }
}

static void linear_backward(kl_network *net) {
    size_t count = net->batch.count, outputs = net->arch.outputs, width = kl_row_width(&net->arch);
    if (net->linear) kl_layer_weight_gradient(net, net->linear, net->output_gradients, net->numbers);
    for (size_t r = 0; net->entries && r < count; r++) {
        for (size_t c = 0; c < outputs; c++) {
            float upstream = net->output_gradients[r * outputs + c];
            for (size_t e = net->batch.starts[r]; e < net->batch.starts[r + 1]; e++)
                net->row_gradients[e * width + c] = net->batch.values[e] * upstream;
        }
    }
}

/* Pairs one more feature with all those before it. Unlike the usual difference of squares, this cancels
 * nothing where one value is far larger than the rest. */
static inline void pair_up(float *restrict products, float *restrict sums, const float *restrict factors,
                           float value, size_t dim) {
    for (size_t k = 0; k < dim; k++) {
        products[k] += value * factors[k] * sums[k];
        sums[k] += value * factors[k];
    }
}

static void pairs_forward(kl_network *net) {
    size_t count = net->batch.count, dim = net->arch.dim, numbers = net->arch.numbers;
    memset(net->sums, 0, count * dim * sizeof(float));
    memset(net->products, 0, count * dim * sizeof(float));
    for (size_t r = 0; r < count; r++) {
        float *products = net->products + r * dim, *sums = net->sums + r * dim;
        for (size_t j = 0; j < numbers; j++)
            pair_up(products, sums, net->factors->values + j * dim, net->numbers[r * numbers + j], dim);
        for (size_t e = first_entry(net, r); e < first_entry(net, r + 1); e++)
            pair_up(products, sums, net->rows + embedding_at(net, e), net->batch.values[e], dim);
        for (size_t k = 0; !net->mix && k < dim; k++) net->outputs[r] += products[k];
    }
    if (net->mix) kl_layer_apply(net, net->outputs, net->products, net->mix);
}

/* A feature's factors are paired with the sum of all the other features' factors. */
static inline void add_pair_gradient(float *restrict gradient, const float *factors, float value,
                                     const float *sums, const float *upstream, size_t dim) {
    for (size_t k = 0; k < dim; k++) gradient[k] += upstream[k] * value * (sums[k] - value * factors[k]);
}

static void pairs_backward(kl_network *net) {
    size_t count = net->batch.count, dim = net->arch.dim, numbers = net->arch.numbers;
    if (net->mix) {
        kl_layer_weight_gradient(net, net->mix, net->output_gradients, net->products);
        kl_layer_input_gradient(net, net->product_gradients, net->output_gradients, net->mix, 0);
    }
    for (size_t r = 0; r < count; r++) {
        float *upstream = net->product_gradients + r * dim, *sums = net->sums + r * dim;
        for (size_t k = 0; !net->mix && k < dim; k++) upstream[k] = net->output_gradients[r];
        for (size_t j = 0; j < numbers; j++)
            add_pair_gradient(net->factors->gradient + j * dim, net->factors->values + j * dim,
                              net->numbers[r * numbers + j], sums, upstream, dim);
        for (size_t e = first_entry(net, r); e < first_entry(net, r + 1); e++)
            add_pair_gradient(net->row_gradients + embedding_at(net, e), net->rows + embedding_at(net, e),
                              net->batch.values[e], sums, upstream, dim);
    }
}

/* The first layer reads a record's numbers, then the sum of the embeddings in each of its fields. */
static void join_inputs(kl_network *net) {
    size_t dim = net->arch.dim, numbers = net->arch.numbers, embeddings = net->arch.fields * dim;
    for (size_t r = 0; r < net->batch.count; r++) {
        float *joined = net->joined + r * (numbers + embeddings);
        memcpy(joined, net->numbers + r * numbers, numbers * sizeof(float));
        memset(joined + numbers, 0, embeddings * sizeof(float));
        for (size_t e = first_entry(net, r); e < first_entry(net, r + 1); e++)
            add_scaled(joined + numbers + net->batch.fields[e] * dim, net->rows + embedding_at(net, e),
                       net->batch.values[e], dim);
    }
}

static const float *layer_input(const kl_network *net, size_t layer) {
    return layer ? net->layers[layer - 1].activations : net->joined;
}

static void deep_forward(kl_network *net) {
    size_t count = net->batch.count, last = net->arch.hidden.count;
    if (net->arch.fields) join_inputs(net);
    for (size_t i = 0; i < last; i++) {
        const kl_weights *weight = net->layers[i].weight;
        float *out = net->layers[i].activations;
        kl_repeat_row(out, net->layers[i].bias->values, count, weight->rows);
        kl_layer_apply(net, out, layer_input(net, i), weight);
        for (size_t j = 0; j < count * weight->rows; j++) out[j] = out[j] < 0 ? 0 : out[j];
    }
    const kl_weights *weight = net->layers[last].weight;
    kl_layer_apply(net, net->outputs, layer_input(net, last), weight);
}

static void relu_backward(float *restrict gradients, const float *restrict activations, size_t n) {
    for (size_t i = 0; i < n; i++) gradients[i] = activations[i] > 0 ? gradients[i] : 0;
}

static void embeddings_backward(kl_network *net, const float *upstream) {
    const kl_weights *weight = net->layers[0].weight;
    size_t dim = net->arch.dim;
    kl_layer_input_gradient(net, net->embedding_gradients, upstream, weight, net->arch.numbers);
    for (size_t r = 0; r < net->batch.count; r++)
        for (size_t e = first_entry(net, r); e < first_entry(net, r + 1); e++)
            add_scaled(net->row_gradients + embedding_at(net, e),
                       net->embedding_gradients + (r * net->arch.fields + net->batch.fields[e]) * dim,
                       net->batch.values[e], dim);
}

static void deep_backward(kl_network *net) {
    size_t count = net->batch.count;
    const float *upstream = net->output_gradients;
    for (size_t i = net->arch.hidden.count;; i--) {
        const kl_weights *weight = net->layers[i].weight;
        kl_layer_weight_gradient(net, weight, upstream, layer_input(net, i));
        if (!i) break;
        const kl_layer *below = &net->layers[i - 1];
        kl_layer_input_gradient(net, below->gradients, upstream, weight, 0);
        relu_backward(below->gradients, below->activations, count * weight->columns);
        kl_sum_rows(below->bias->gradient, below->gradients, count, weight->columns);
        upstream = below->gradients;
    }
    if (net->arch.fields) embeddings_backward(net, upstream);
}

void kl_network_forward(kl_network *net) {
    kl_repeat_row(net->outputs, net->bias->values, net->batch.count, net->arch.outputs);
    if (kl_has_linear(net->arch.kind)) linear_forward(net);
    if (kl_has_pairs(net->arch.kind)) pairs_forward(net);
    if (kl_has_deep(net->arch.kind)) deep_forward(net);
}

/* Starts the gradient of each embedding as that of its penalty. */
static void penalise(kl_network *net, float strength) {
    size_t width = kl_row_width(&net->arch), dim = net->arch.dim;
    for (size_t e = 0; e < net->entries; e++) {
        float value = net->batch.values[e], pull = strength * value * value;
        for (size_t k = width - dim; k < width; k++)
            net->row_gradients[e * width + k] = pull * net->rows[e * width + k];
    }
    for (size_t j = 0; net->factors && j < net->arch.numbers; j++) {
        float squares = 0;
        for (size_t r = 0; r < net->batch.count; r++) {
            float value = net->numbers[r * net->arch.numbers + j];
            squares += value * value;
        }
        for (size_t k = 0; k < dim; k++)
            net->factors->gradient[j * dim + k] = strength * squares * net->factors->values[j * dim + k];
    }
}

void kl_network_backward(kl_network *net, float embedding_l2) {
    kl_sum_rows(net->bias->gradient, net->output_gradients, net->batch.count, net->arch.outputs);
    if (net->arch.dim) penalise(net, embedding_l2 / (float)net->batch.count);
    if (kl_has_linear(net->arch.kind)) linear_backward(net);
    if (kl_has_pairs(net->arch.kind)) pairs_backward(net);
    if (kl_has_deep(net->arch.kind)) deep_backward(net);
}
