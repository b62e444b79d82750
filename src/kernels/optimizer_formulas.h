/* optimizer_formulas.h: the optimizers, compiled once for each instruction set.
 *
 * Whatever gets no gradient decays towards the denormals, on which many CPUs are a hundred times slower. The
 * CPU's own flush-to-zero differs between makers, so values that small are zeroed here by masks. */
#ifndef KL_KERNELS_OPTIMIZER_FORMULAS_H
#define KL_KERNELS_OPTIMIZER_FORMULAS_H

#include "kernels/kernels.h"
#include "kernels/simd.h"

/* Zeroes a weight or momentum that would become denormal when multiplied by a learning rate or a weight
 * decay. */
INLINE vec flush_tiny(vec x) { return zero_within(x, 0x1p-100F); }

/* Zeroes a gradient whose square would become denormal when multiplied by 1 - beta2. */
INLINE vec flush_tiny_gradient(vec x) { return zero_within(x, 0x1p-58F); }

/* Some lanes of one array of state, whose next array lies `stride` floats on. */
typedef struct {
    float *at;
    size_t stride, lanes;
} cursor;

INLINE vec next_state(cursor *state) {
    state->at += state->stride;
    return load(state->at, state->lanes);
}

INLINE vec put_state(const cursor *state, vec x) {
    store(state->at, x, state->lanes);
    return x;
}

/* State is zeroed as it is read, not as it is written: that keeps the chain of dependent operations short. */
INLINE vec next_momentum(cursor *state, float keep, vec added) {
    return put_state(state, flush_tiny(next_state(state)) * keep + added);
}

INLINE vec mean_square(const kl_update_params *r, vec mean, vec x) {
    return (vec)((mask)mean & ((mask)mean > bits_of(0x1p-124F))) * r->keep2 + x * x * r->take2;
}

/* Each formula takes weights and their gradients, moves the state on, and returns the new weights. */

INLINE vec sgd(const kl_update_params *r, vec w, vec g, cursor *state) {
    if (!r->has_momentum) return w - g * r->lr;
    vec velocity = next_momentum(state, r->keep1, g * r->take1);
    return w - (r->nesterov ? g + velocity * r->momentum : velocity) * r->lr;
}

INLINE vec adagrad(const kl_update_params *r, vec w, vec g, cursor *state) {
    vec sum = put_state(state, next_state(state) + g * g);
    return w - g * r->lr / (root(sum) + r->eps);
}

INLINE vec adadelta(const kl_update_params *r, vec w, vec g, cursor *state) {
    vec gradients = put_state(state, mean_square(r, next_state(state), g));
    vec deltas = next_state(state);
    vec delta = root(deltas + r->eps) / root(gradients + r->eps) * g;
    put_state(state, mean_square(r, deltas, flush_tiny_gradient(delta)));
    return w - delta * r->lr;
}

INLINE vec adam(const kl_update_params *r, vec w, vec g, cursor *state) {
    vec m = next_momentum(state, r->keep1, g * r->take1);
    vec v = put_state(state, mean_square(r, next_state(state), g));
    if (r->amsgrad) v = put_state(state, larger(next_state(state), v));
    if (r->shrinks) w = flush_tiny(w) * r->shrink;
    return w - m * r->lr / (root(v) + r->eps);
}

INLINE vec rmsprop(const kl_update_params *r, vec w, vec g, cursor *state) {
    vec v = put_state(state, mean_square(r, next_state(state), g));
    if (r->centered) {
        vec mean = flush_tiny_gradient(next_momentum(state, r->keep2, g * r->take2));
        v = larger((vec){0}, v - mean * mean); /* Rounding can take a steady gradient's variance below 0. */
    }
    vec step = g / (root(v) + r->eps);
    if (r->has_momentum) step = next_momentum(state, r->keep1, step);
    return w - step * r->lr;
}

/* z is kept multiplied by the learning rate, so that a schedule scales the steps and not the weights. */
INLINE vec ftrl(const kl_update_params *r, vec w, vec g, cursor *state) {
    vec before = next_state(state), sum = put_state(state, before + g * g);
    vec z = next_momentum(state, 1, g * r->lr - (root(sum) - root(before)) * w);
    vec excess = choose(z > 0, r->l1 - z, -r->l1 - z);
    vec curvature = root(sum) + r->eps + r->l2;
    return choose(sum > 0, choose(beyond(z, r->l1), excess / curvature, (vec){0}), w);
}

INLINE void update_lanes(kl_formula formula, const kl_update_params *r, float *values, const float *gradient,
                         size_t stride, size_t i, size_t n) {
    cursor state = {values + i, stride, n};
    vec w = load(values + i, n), g = load(gradient + i, n) * r->scale;
    if (r->decays) g += flush_tiny(w) * r->weight_decay;
    g = flush_tiny_gradient(g);
    switch (formula) {
    case KL_FORMULA_SGD: w = sgd(r, w, g, &state); break;
    case KL_FORMULA_ADAGRAD: w = adagrad(r, w, g, &state); break;
    case KL_FORMULA_ADADELTA: w = adadelta(r, w, g, &state); break;
    case KL_FORMULA_ADAM: w = adam(r, w, g, &state); break;
    case KL_FORMULA_RMSPROP: w = rmsprop(r, w, g, &state); break;
    case KL_FORMULA_FTRL: w = ftrl(r, w, g, &state); break;
    }
    store(values + i, w, n);
}

INLINE void update_all(kl_formula formula, const kl_update_params *r, float *const *values,
                       const float *const *gradients, size_t count, size_t n) {
    for (size_t row = 0; row < count; row++) {
        float *row_values = values[row];
        const float *gradient = gradients[row];
        FOR_LANES(n, update_lanes, formula, r, row_values, gradient, n);
    }
}

/* Each case is a loop of its own, with the formula inlined. */
KERNEL void kernel_update(const kl_update_params *rule, float *const *values, const float *const *gradients,
                          size_t count, size_t n) {
    const kl_update_params r = *rule; /* No store can alias a copy, so it stays in registers. */
    switch (r.formula) {
    case KL_FORMULA_SGD: update_all(KL_FORMULA_SGD, &r, values, gradients, count, n); break;
    case KL_FORMULA_ADAGRAD: update_all(KL_FORMULA_ADAGRAD, &r, values, gradients, count, n); break;
    case KL_FORMULA_ADADELTA: update_all(KL_FORMULA_ADADELTA, &r, values, gradients, count, n); break;
    case KL_FORMULA_ADAM: update_all(KL_FORMULA_ADAM, &r, values, gradients, count, n); break;
    case KL_FORMULA_RMSPROP: update_all(KL_FORMULA_RMSPROP, &r, values, gradients, count, n); break;
    case KL_FORMULA_FTRL: update_all(KL_FORMULA_FTRL, &r, values, gradients, count, n); break;
    }
}

#endif
