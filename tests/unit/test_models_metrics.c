/* Losses, metrics and the scaling of numbers, against their definitions. */
#include <math.h>

#include "base/hash.h"
#include "data/schema/features.h"
#include "models/exp_log.h"
#include "models/metrics.h"
#include "support/check.h"

#define assert_near(got, want, tolerance)                                                                    \
    do {                                                                                                     \
        if (!(fabs((got) - (want)) <= (tolerance)))                                                          \
            fail_msg("%s is %.17g, not %.17g", #got, (double)(got), (double)(want));                         \
    } while (0)

static void test_exp_and_ln_agree_with_libm(void **state) {
    (void)state;
    kl_rng rng = {1};
    for (int i = 0; i < 100000; i++) {
        double x = -60 * kl_rng_unit(&rng), y = exp(80 * kl_rng_unit(&rng) - 40);
        assert_near(kl_exp(x) / exp(x), 1, 2e-14);
        assert_near(kl_ln(y), log(y), 2e-14);
    }
    assert_true(kl_exp(0) == 1 && kl_ln(1) == 0 && kl_exp(-INFINITY) == 0);
    assert_true(isnan(kl_exp(NAN)) && isnan(kl_ln(NAN)));
}

static json_t *metrics_of(kl_loss objective, const kl_batch *batch, const float *outputs) {
    kl_error err;
    float scratch[16];
    kl_model_metrics metrics = {.objective = objective};
    assert_ok(kl_model_metrics_add(&metrics, batch, outputs, scratch, &err));
    json_t *json = kl_model_metrics_to_json(&metrics);
    kl_model_metrics_free(&metrics);
    return json;
}

static double metric(const json_t *json, const char *name) {
    assert_true(json_is_real(json_object_get(json, name)));
    return json_real_value(json_object_get(json, name));
}

static void test_mse_is_in_the_labels_units(void **state) {
    (void)state;
    kl_loss objective = {.mean = 1000, .scale = 10};
    kl_batch batch = {.count = 2, .labels = (double[]){1013, 976}};
    json_t *json = metrics_of(objective, &batch, (float[]){1, -2});
    assert_near(metric(json, "mse"), (9 + 16) / 2.0, 1e-9);
    assert_int_equal(json_object_size(json), 2);
    json_decref(json);
    json = metrics_of(objective, &batch, (float[]){1, NAN});
    assert_true(json_is_null(json_object_get(json, "mse")));
    json_decref(json);
}

static void test_figures_of_two_classes(void **state) {
    (void)state;
    kl_batch batch = {.count = 4, .classes = (int32_t[]){1, 0, 1, 0}};
    json_t *json = metrics_of((kl_loss){.classes = 2}, &batch, (float[]){2, -1, -1, 1000});
    assert_near(metric(json, "accuracy"), 0.5, 0);
    assert_near(metric(json, "auc"), 1.5 / 4, 0);
    assert_near(metric(json, "logloss"), (log1p(exp(-2)) + log1p(exp(-1)) + log1p(exp(1)) + 1000) / 4, 1e-12);
    json_decref(json);
    batch.count = 1;
    json = metrics_of((kl_loss){.classes = 2}, &batch, (float[]){2});
    assert_null(json_object_get(json, "auc"));
    json_decref(json);
}

static void test_a_weight_counts_as_so_many_copies(void **state) {
    (void)state;
    kl_batch weighted = {.count = 4, .classes = (int32_t[]){1, 0, 1, 0}, .weights = (float[]){2, 3, 1, 0}};
    kl_batch copies = {.count = 6, .classes = (int32_t[]){1, 1, 0, 0, 0, 1}};
    json_t *got = metrics_of((kl_loss){.classes = 2, .mean_weight = 7}, &weighted, (float[]){2, 1, -1, 9});
    json_t *want = metrics_of((kl_loss){.classes = 2}, &copies, (float[]){2, 2, 1, 1, 1, -1});
    static const char *const names[] = {"accuracy", "auc", "logloss"};
    for (size_t i = 0; i < KL_COUNT(names); i++)
        assert_near(metric(got, names[i]), metric(want, names[i]), 1e-12);
    json_decref(got);
    json_decref(want);
}

static void test_figures_of_many_classes(void **state) {
    (void)state;
    kl_batch batch = {.count = 2, .classes = (int32_t[]){2, 0}};
    json_t *json = metrics_of((kl_loss){.classes = 3}, &batch, (float[]){0, 1, 2, 500, 1000, -1000});
    assert_near(metric(json, "accuracy"), 0.5, 0);
    assert_near(metric(json, "logloss"), (log(1 + exp(1) + exp(2)) - 2 + 500) / 2, 1e-12);
    assert_null(json_object_get(json, "auc"));
    json_decref(json);
}

static void test_auc_counts_ordered_pairs(void **state) {
    (void)state;
    enum { COUNT = 400 };
    kl_rng rng = {2};
    kl_auc auc = {0};
    float scores[COUNT];
    for (int i = 0; i < COUNT; i++) {
        scores[i] = (float)((int)kl_rng_below(&rng, 40) - 25 + 8 * (i % 2)) / 4;
        if (scores[i] == 0 && i % 3) scores[i] = -0.0F;
        assert_true(kl_auc_add(&auc, scores[i], i % 2, 1));
    }
    double ordered = 0;
    for (int p = 1; p < COUNT; p += 2)
        for (int n = 0; n < COUNT; n += 2)
            ordered += scores[p] > scores[n] ? 1 : scores[p] == scores[n] ? 0.5 : 0;
    assert_near(kl_auc_value(&auc), ordered * 4 / COUNT / COUNT, 1e-15);
    kl_auc_free(&auc);
}

static void test_auc_of_a_long_stream_takes_bounded_memory(void **state) {
    (void)state;
    enum { PAIRS = 2 * KL_AUC_EXACT };
    kl_auc auc = {0};
    /* Negatives lie evenly on [0, 1) and positives on [0.5, 1.5): 7 pairs of 8 are in order. */
    for (int i = 0; i < PAIRS; i++)
        assert_true(kl_auc_add(&auc, (float)i / PAIRS, false, 1) &&
                    kl_auc_add(&auc, 0.5F + (float)i / PAIRS, true, 1));
    assert_true(auc.lost_bits > 0 && auc.bins.count + auc.pending[0].count + auc.pending[1].count <= PAIRS);
    assert_near(kl_auc_value(&auc), 0.875, 1e-6);
    kl_auc_free(&auc);
}

static void test_numbers_are_scaled_by_their_kind(void **state) {
    (void)state;
    kl_error err;
    kl_moments moments[] = {
        {.mean = 100, .deviation = 10, .min = 0, .max = 200, .missing = 1},
        {.mean = 7, .min = 7, .max = 7},
        {.mean = 0, .deviation = 1e-39, .min = -1e-39, .max = 1e-39},
        {.mean = 10, .deviation = 1, .min = 0, .max = 255},
        {.mean = 20, .deviation = 7, .min = 0, .max = 255},
    };
    kl_column list[] = {{.kind = KL_COLUMN_NUMERIC, .width = 3, .plain = true},
                        {.kind = KL_COLUMN_PIXELS, .first = 3, .width = 2, .plain = true}};
    kl_columns columns = {.list = {list, 2, 2}, .dense_width = 5, .dense = moments};
    const float dense[] = {120, 7, 1e-39F, 15, 10, NAN, 9999, NAN, 10, 20};
    const float want[] = {2, 0, 1, 1, -2, 0, 0, 0, 0, 0, 0, 1};
    float got[KL_COUNT(want)];
    kl_features features;
    assert_ok(kl_features_from_json(NULL, &columns, &features, &err));
    assert_int_equal(features.numbers.count, 6);
    kl_features_numbers(&features, &(kl_batch){.count = 2, .dense_width = 5, .dense = dense}, got);
    for (size_t i = 0; i < KL_COUNT(want); i++) assert_near((double)got[i], want[i], 1e-5);
    kl_features_free(&features);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_exp_and_ln_agree_with_libm),
        cmocka_unit_test(test_mse_is_in_the_labels_units),
        cmocka_unit_test(test_figures_of_two_classes),
        cmocka_unit_test(test_a_weight_counts_as_so_many_copies),
        cmocka_unit_test(test_figures_of_many_classes),
        cmocka_unit_test(test_auc_counts_ordered_pairs),
        cmocka_unit_test(test_auc_of_a_long_stream_takes_bounded_memory),
        cmocka_unit_test(test_numbers_are_scaled_by_their_kind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
