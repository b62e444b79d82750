#include "models/network_tensors.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { MAX_PARAMETERS = 1 << 30, LINE_FLOATS = 16 };

static kl_weights *add_weights(kl_network *net, const char *name, uint32_t rows, uint32_t columns) {
    kl_weights *weights = &net->weights[net->weight_count++];
    *weights = (kl_weights){.rows = rows, .columns = columns};
    snprintf(weights->name, sizeof weights->name, "%s", name);
    return weights;
}

static kl_weights *add_bias(kl_network *net, const char *name, uint32_t rows) {
    kl_weights *bias = add_weights(net, name, rows, 1);
    bias->bias = true;
    return bias;
}

static void add_layers(kl_network *net) {
    const kl_architecture *arch = &net->arch;
    uint32_t inputs = arch->numbers + arch->fields * arch->dim;
    for (uint32_t i = 0; i < arch->hidden.count; i++) {
        char name[32];
        snprintf(name, sizeof name, "hidden.%u.weight", i);
        net->layers[i].weight = add_weights(net, name, arch->hidden.widths[i], inputs);
        inputs = arch->hidden.widths[i];
        snprintf(name, sizeof name, "hidden.%u.bias", i);
        net->layers[i].bias = add_bias(net, name, inputs);
    }
    net->layers[arch->hidden.count].weight = add_weights(net, "output.weight", arch->outputs, inputs);
}

static kl_code allocate_weights(kl_network *net, kl_error *err) {
    size_t total = 0;
    for (uint32_t i = 0; i < net->weight_count; i++) total += kl_weights_count(&net->weights[i]);
    if (total > MAX_PARAMETERS)
        return kl_fail(err, KL_EINVAL, 0,
                       "the model would have %zu dense weights, and the most is %d; use a smaller --hidden "
                       "or --dim, or fewer columns or classes",
                       total, MAX_PARAMETERS);
    for (uint32_t i = 0; i < net->weight_count; i++) {
        kl_weights *weights = &net->weights[i];
        weights->values = calloc(kl_weights_count(weights), sizeof(float));
        weights->gradient = calloc(kl_weights_count(weights), sizeof(float));
        if (!weights->values || !weights->gradient) return kl_fail_memory(err);
    }
    return KL_OK;
}

kl_code kl_network_open(kl_network *net, const kl_architecture *arch, kl_error *err) {
    *net = (kl_network){.arch = *arch};
    net->bias = add_bias(net, "bias", arch->outputs);
    if (kl_has_linear(arch->kind) && arch->numbers)
        net->linear = add_weights(net, "linear.weight", arch->outputs, arch->numbers);
    if (kl_has_pairs(arch->kind) && arch->numbers)
        net->factors = add_weights(net, "pairs.factors", arch->numbers, arch->dim);
    if (kl_has_pairs(arch->kind) && arch->outputs > 1)
        net->mix = add_weights(net, "pairs.mix", arch->outputs, arch->dim);
    if (kl_has_deep(arch->kind)) add_layers(net);
    return allocate_weights(net, err);
}

void kl_network_close(kl_network *net) {
    for (uint32_t i = 0; i < net->weight_count; i++) {
        free(net->weights[i].values);
        free(net->weights[i].gradient);
    }
    free(net->scratch.at);
    kl_thread_pool_free(net->thread_pool);
}

static void draw_uniform(kl_weights *weights, uint64_t seed, double bound) {
    kl_rng rng = {kl_hash(weights->name, strlen(weights->name), seed)};
    for (size_t i = 0; i < kl_weights_count(weights); i++)
        weights->values[i] = (float)((2 * kl_rng_unit(&rng) - 1) * bound);
}

void kl_network_randomise(kl_network *net, uint64_t seed, float factor_scale) {
    /* The linear weights start slightly off zero, so that the seed matters even if one batch holds all the
     * data. */
    if (net->linear) draw_uniform(net->linear, seed, 0.01 / sqrt(net->arch.numbers));
    if (net->factors) draw_uniform(net->factors, seed, factor_scale);
    if (net->mix) draw_uniform(net->mix, seed, 1);
    for (uint32_t i = 0; kl_has_deep(net->arch.kind) && i <= net->arch.hidden.count; i++)
        draw_uniform(net->layers[i].weight, seed, 1 / sqrt(net->layers[i].weight->columns));
}

/* A bump allocator over `scratch`. With no base, it only adds up the sizes. */
typedef struct {
    float *base;
    size_t used;
} allocator;

static float *allocate(allocator *from, size_t count) {
    float *part = from->base ? from->base + from->used : NULL;
    from->used += (count + LINE_FLOATS - 1) / LINE_FLOATS * LINE_FLOATS;
    return part;
}

static size_t lay_out(kl_network *net, allocator from) {
    const kl_architecture *arch = &net->arch;
    size_t count = net->batch.count, embeddings = (size_t)arch->fields * arch->dim;
    net->numbers = allocate(&from, count * arch->numbers);
    net->rows = allocate(&from, net->entries * kl_row_width(arch));
    net->row_gradients = allocate(&from, net->entries * kl_row_width(arch));
    net->outputs = allocate(&from, count * arch->outputs);
    net->output_gradients = allocate(&from, count * arch->outputs);
    if (kl_has_pairs(arch->kind)) {
        net->sums = allocate(&from, count * arch->dim);
        net->products = allocate(&from, count * arch->dim);
        net->product_gradients = allocate(&from, count * arch->dim);
    }
    if (kl_has_deep(arch->kind)) {
        net->joined = embeddings ? allocate(&from, count * (arch->numbers + embeddings)) : net->numbers;
        net->embedding_gradients = allocate(&from, count * embeddings);
    }
    for (uint32_t i = 0; i < arch->hidden.count; i++) {
        net->layers[i].activations = allocate(&from, count * arch->hidden.widths[i]);
        net->layers[i].gradients = allocate(&from, count * arch->hidden.widths[i]);
    }
    return from.used;
}

kl_code kl_network_begin(kl_network *net, const kl_batch *batch, kl_error *err) {
    assert(batch->count && (!net->arch.fields || !batch->starts[0]));
    net->batch = *batch;
    net->entries = net->arch.fields ? batch->starts[batch->count] : 0;
    if (!kl_list_reserve(&net->scratch, lay_out(net, (allocator){0}))) return kl_fail_memory(err);
    lay_out(net, (allocator){.base = net->scratch.at});
    return KL_OK;
}
