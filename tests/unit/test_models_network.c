/* The networks' gradients against finite differences, and their outputs against the formulas. */
#include <math.h>

#include "base/hash.h"
#include "models/forward_backward.h"
#include "models/loss.h"
#include "support/check.h"

enum { RECORDS = 5, NUMBERS = 3, FIELDS = 2, DIM = 3, CLASSES = 4, MOST_ENTRIES = RECORDS * 4 };
static const float PENALTY = 0.3F;

/* A network with random weights, begun on a random batch. Records have 0 to 4 entries, in any field. */
typedef struct {
    kl_network net;
    kl_loss objective;
    uint32_t starts[RECORDS + 1], fields[MOST_ENTRIES];
    float values[MOST_ENTRIES];
    double labels[RECORDS];
    int32_t classes[RECORDS];
} example;

static void draw(float *values, size_t count, kl_rng *rng) {
    for (size_t i = 0; i < count; i++) values[i] = (float)(1.6 * kl_rng_unit(rng) - 0.8);
}

static void example_open(example *x, kl_model_kind kind, uint32_t classes, uint32_t numbers,
                         uint32_t fields) {
    kl_error err;
    kl_rng rng = {kind * 1000 + classes * 100 + numbers * 10 + fields};
    *x = (example){.objective = {.classes = classes, .mean = 1, .scale = 1}};
    kl_architecture arch = {
        .kind = kind, .numbers = numbers, .fields = fields, .outputs = kl_loss_outputs(&x->objective)};
    if (kl_has_embeddings(&arch)) arch.dim = DIM;
    if (kl_has_deep(kind)) arch.hidden = (kl_layers){2, {7, 5}};
    for (uint32_t r = 0; r < RECORDS; r++) {
        x->starts[r + 1] = x->starts[r] + (fields ? (r + 3) % 5 : 0);
        x->labels[r] = 3 * kl_rng_unit(&rng);
        x->classes[r] = classes ? (int32_t)(r % classes) : -1;
    }
    for (uint32_t e = 0; e < x->starts[RECORDS]; e++) x->fields[e] = (uint32_t)kl_rng_below(&rng, fields);
    draw(x->values, MOST_ENTRIES, &rng);
    kl_batch batch = {.count = RECORDS,
                      .starts = x->starts,
                      .values = x->values,
                      .fields = x->fields,
                      .labels = x->labels,
                      .classes = x->classes};
    assert_ok(kl_network_open(&x->net, &arch, &err));
    assert_ok(kl_network_begin(&x->net, &batch, &err));
    draw(x->net.scratch.at, x->net.scratch.capacity, &rng); /* the inputs, and junk in all else */
    for (uint32_t i = 0; i < x->net.weight_count; i++) {
        draw(x->net.weights[i].values, kl_weights_count(&x->net.weights[i]), &rng);
        draw(x->net.weights[i].gradient, kl_weights_count(&x->net.weights[i]), &rng);
    }
}

/* Factor k of a record's feature f, times its value. The numbers come first, then the entries. */
static double factor(const example *x, size_t record, size_t f, size_t k) {
    const kl_network *net = &x->net;
    size_t numbers = net->arch.numbers, entry = x->starts[record] + f - numbers;
    if (f < numbers)
        return net->factors ? net->numbers[record * numbers + f] * net->factors->values[f * DIM + k] : 0;
    return x->values[entry] * net->rows[(entry + 1) * kl_row_width(&net->arch) - DIM + k];
}

static size_t features(const example *x, size_t record) {
    return x->net.arch.numbers + x->starts[record + 1] - x->starts[record];
}

static double objective(example *x) {
    kl_network_forward(&x->net);
    double loss = kl_loss_compute(&x->objective, &x->net.batch, x->net.outputs, x->net.output_gradients);
    for (size_t r = 0; r < RECORDS; r++)
        for (size_t f = 0; f < features(x, r); f++)
            for (size_t k = 0; k < x->net.arch.dim; k++)
                loss += PENALTY / 2 * pow(factor(x, r, f, k), 2) / RECORDS;
    return loss;
}

/* Which units are on. A difference across a change of that is no derivative. */
static uint64_t active_units(const kl_network *net) {
    uint64_t hash = 0;
    for (uint32_t i = 0; i < net->arch.hidden.count; i++)
        for (size_t j = 0; j < (size_t)RECORDS * net->arch.hidden.widths[i]; j++)
            hash = kl_derive(hash, net->layers[i].activations[j] > 0);
    return hash;
}

static void check_gradient(example *x, const char *name, float *values, const float *gradient, size_t count) {
    const float step = 1.0F / 512;
    size_t telling = 0;
    for (size_t i = 0; i < count; i++) {
        float kept = values[i];
        values[i] = kept + step;
        double above = objective(x);
        uint64_t sparse_scaler = active_units(&x->net);
        values[i] = kept - step;
        double slope = (above - objective(x)) / (2 * step);
        values[i] = kept;
        if (sparse_scaler != active_units(&x->net)) continue;
        telling += fabs(slope) > 2e-3;
        if (!(fabs(slope - gradient[i]) <= 2e-4 + 1e-3 * fabs(slope)))
            fail_msg("%s, %u classes, %u numbers, %u fields: %s[%zu] has the gradient %g and the slope %g",
                     kl_model_name(x->net.arch.kind), x->objective.classes, x->net.arch.numbers,
                     x->net.arch.fields, name, i, gradient[i], slope);
    }
    if (count && !telling)
        fail_msg("%s: no slope of %s is large enough to tell", kl_model_name(x->net.arch.kind), name);
}

static void check_gradients(kl_model_kind kind, uint32_t classes, uint32_t numbers, uint32_t fields) {
    example x;
    example_open(&x, kind, classes, numbers, fields);
    objective(&x);
    kl_network_backward(&x.net, PENALTY);
    for (kl_weights *w = x.net.weights; w < x.net.weights + x.net.weight_count; w++)
        check_gradient(&x, w->name, w->values, w->gradient, kl_weights_count(w));
    check_gradient(&x, "rows", x.net.rows, x.net.row_gradients, x.net.entries * kl_row_width(&x.net.arch));
    kl_network_close(&x.net);
}

static void test_gradients_agree_with_finite_differences(void **state) {
    (void)state;
    static const uint32_t classes[] = {0, 2, CLASSES};
    for (kl_model_kind kind = KL_MODEL_LINEAR; kind <= KL_MODEL_DEEPFM; kind++) {
        for (size_t c = 0; c < KL_COUNT(classes); c++) {
            check_gradients(kind, classes[c], NUMBERS, 0);
            check_gradients(kind, classes[c], 0, FIELDS);
            check_gradients(kind, classes[c], NUMBERS, FIELDS);
        }
    }
}

static void test_fm_is_the_sum_over_all_pairs(void **state) {
    (void)state;
    example x;
    example_open(&x, KL_MODEL_FM, 0, NUMBERS, FIELDS);
    kl_network_forward(&x.net);
    for (size_t r = 0; r < RECORDS; r++) {
        double want = x.net.bias->values[0];
        for (size_t j = 0; j < NUMBERS; j++) want += x.net.linear->values[j] * x.net.numbers[r * NUMBERS + j];
        for (size_t e = x.starts[r]; e < x.starts[r + 1]; e++)
            want += x.net.rows[e * (1 + DIM)] * x.values[e];
        for (size_t f = 0; f < features(&x, r); f++)
            for (size_t g = 0; g < f; g++)
                for (size_t k = 0; k < DIM; k++) want += factor(&x, r, f, k) * factor(&x, r, g, k);
        assert_float_equal(x.net.outputs[r], want, 1e-5);
    }
    kl_network_close(&x.net);
}

static void test_a_smaller_batch_needs_no_memory(void **state) {
    (void)state;
    kl_error err;
    example x;
    example_open(&x, KL_MODEL_DEEPFM, CLASSES, NUMBERS, FIELDS);
    const float *scratch = x.net.scratch.at;
    size_t capacity = x.net.scratch.capacity;
    kl_batch batch = x.net.batch;
    for (; batch.count; batch.count--) assert_ok(kl_network_begin(&x.net, &batch, &err));
    assert_ptr_equal(x.net.scratch.at, scratch);
    assert_int_equal(x.net.scratch.capacity, capacity);
    kl_network_close(&x.net);
}

static uint64_t initial_weights(uint64_t seed) {
    kl_error err;
    kl_network net;
    uint64_t hash = 0;
    assert_ok(kl_network_open(
        &net, &(kl_architecture){KL_MODEL_DEEPFM, NUMBERS, FIELDS, CLASSES, DIM, {1, {6}}}, &err));
    kl_network_randomise(&net, seed, 0.1F);
    for (uint32_t i = 0; i < net.weight_count; i++)
        hash = kl_hash(net.weights[i].values, kl_weights_count(&net.weights[i]) * sizeof(float), hash);
    kl_network_close(&net);
    return hash;
}

static void test_initial_weights_follow_the_seed(void **state) {
    (void)state;
    assert_int_equal(initial_weights(1), initial_weights(1));
    assert_int_not_equal(initial_weights(1), initial_weights(2));
    assert_int_not_equal(initial_weights(1), initial_weights(1 + (1ULL << 32)));
}

static void test_a_huge_network_is_refused(void **state) {
    (void)state;
    kl_error err;
    kl_network net;
    kl_architecture arch = {KL_MODEL_MLP, 10, 0, 1, 0, {2, {KL_MAX_LAYER_WIDTH, KL_MAX_LAYER_WIDTH}}};
    assert_int_equal(kl_network_open(&net, &arch, &err), KL_EINVAL);
    assert_contains(err.text, "--hidden");
    kl_network_close(&net);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gradients_agree_with_finite_differences),
        cmocka_unit_test(test_fm_is_the_sum_over_all_pairs),
        cmocka_unit_test(test_a_smaller_batch_needs_no_memory),
        cmocka_unit_test(test_initial_weights_follow_the_seed),
        cmocka_unit_test(test_a_huge_network_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
