/* How options and the data's statistics become a job. */
#include <math.h>
#include <string.h>

#include "job/optimizer_settings.h"
#include "models/hyperparams.h"
#include "support/check.h"

typedef enum { AMOUNTS, RATINGS, TWO_NUMBERS, WORDS, ONE_WORD, NAMES } label_kind;

/* Two numeric columns and, with `table`, one categorical. */
typedef struct {
    kl_columns columns;
    kl_column list[3];
    kl_moments dense[2];
    kl_class classes[1000];
} described;

static const kl_columns *describe(described *data, uint64_t records, label_kind label, bool table) {
    static const size_t values[] = {
        [AMOUNTS] = 50, [RATINGS] = 5, [TWO_NUMBERS] = 2, [WORDS] = 3, [ONE_WORD] = 1, [NAMES] = 1000};
    bool text = label >= WORDS;
    *data = (described){.list = {{.name = "y", .kind = KL_COLUMN_LABEL},
                                 {.name = "x", .kind = KL_COLUMN_NUMERIC, .width = 2},
                                 {.name = "c", .kind = KL_COLUMN_CATEGORICAL, .distinct = 10}}};
    for (size_t c = 0; c < values[label]; c++)
        data->classes[c] = (kl_class){
            .text = "a", .value = text ? NAN : (double)c * (label == AMOUNTS ? 0.5 : 1), .count = 1};
    data->columns = (kl_columns){
        .list = {data->list, 2 + table, 3},
        .dense_width = 2,
        .dense = data->dense,
        .fields = table,
        .records = records,
        .entries = table ? records : 0,
        .entry_squares = table ? (double)records : 0,
        .label = {.numeric = !text, .categorical = text, .classes = {data->classes, values[label], 0}},
    };
    return &data->columns;
}

static kl_train_options for_model(kl_model_kind kind) {
    kl_train_options options = kl_train_options_empty();
    options.model = (int)kind;
    return options;
}

static kl_code make(const kl_train_options *options, const kl_columns *columns, kl_hyperparams *out,
                    kl_error *err) {
    *out = (kl_hyperparams){0};
    kl_features features = {0};
    kl_code rc = kl_hyperparams_check(options, err);
    if (!rc) rc = kl_hyperparams_make(options, columns, &features, out, err);
    kl_features_free(&features);
    return rc;
}

static void test_the_task_follows_the_model_and_the_label(void **state) {
    (void)state;
    enum { ANY = KL_NOT_CHOSEN, CLASSIFY = KL_GOAL_CLASSIFICATION, REGRESS = KL_GOAL_REGRESSION };
    static const struct {
        const char *name;
        kl_model_kind model;
        label_kind label;
        int goal;
        uint32_t classes;
        const char *refusal;
    } cases[] = {
        {"linear regresses on two values", KL_MODEL_LINEAR, TWO_NUMBERS, ANY, 0, NULL},
        {"linear refuses text", KL_MODEL_LINEAR, WORDS, ANY, 0, "--model logistic"},
        {"logistic takes whole numbers as classes", KL_MODEL_LOGISTIC, RATINGS, ANY, 5, NULL},
        {"logistic doubts amounts", KL_MODEL_LOGISTIC, AMOUNTS, ANY, 0, "--model linear"},
        {"unless told", KL_MODEL_LOGISTIC, AMOUNTS, CLASSIFY, 50, NULL},
        {"a class for each record is doubted", KL_MODEL_MLP, NAMES, ANY, 0, "--label"},
        {"one class is nothing to learn", KL_MODEL_LOGISTIC, ONE_WORD, ANY, 0, "every record"},
        {"mlp classifies text", KL_MODEL_MLP, WORDS, ANY, 3, NULL},
        {"mlp regresses on ratings", KL_MODEL_MLP, RATINGS, ANY, 0, NULL},
        {"or classifies them", KL_MODEL_MLP, RATINGS, CLASSIFY, 5, NULL},
        {"fm classifies two values", KL_MODEL_FM, TWO_NUMBERS, ANY, 2, NULL},
        {"or regresses on them", KL_MODEL_FM, TWO_NUMBERS, REGRESS, 0, NULL},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err = {0};
        described data;
        kl_hyperparams hyperparams;
        kl_train_options options = for_model(cases[i].model);
        options.goal = cases[i].goal;
        kl_code rc = make(&options, describe(&data, 1000, cases[i].label, false), &hyperparams, &err);
        bool right = cases[i].refusal ? rc == KL_EINVAL && strstr(err.text, cases[i].refusal)
                                      : !rc && hyperparams.objective.classes == cases[i].classes;
        if (!right)
            fail_msg("%s: got %u classes, and '%s'", cases[i].name, hyperparams.objective.classes, err.text);
    }
}

static void test_every_default_is_a_valid_setting(void **state) {
    (void)state;
    static const uint64_t sizes[] = {1, 10, 5000, 1ULL << 36};
    for (kl_model_kind model = KL_MODEL_LINEAR; model <= KL_MODEL_DEEPFM; model++) {
        for (int optimizer = KL_NOT_CHOSEN; optimizer <= KL_FTRL; optimizer++) {
            for (size_t i = 0; i < 2 * KL_COUNT(sizes); i++) {
                kl_error err;
                described data;
                kl_hyperparams hyperparams;
                kl_train_options options = for_model(model);
                options.optimizer = optimizer;
                assert_ok(
                    make(&options, describe(&data, sizes[i / 2], TWO_NUMBERS, i % 2), &hyperparams, &err));
                for (uint32_t g = 0; g < hyperparams.group_count; g++) {
                    assert_ok(kl_optimizer_check(&hyperparams.groups[g], &err));
                    assert_true(hyperparams.groups[g].lr > 0);
                    if (optimizer != KL_NOT_CHOSEN) assert_int_equal(hyperparams.groups[g].kind, optimizer);
                }
            }
        }
    }
}

static void test_flags_reach_the_optimizers_that_use_them(void **state) {
    (void)state;
    kl_error err;
    described data;
    kl_hyperparams hyperparams;
    kl_train_options options = for_model(KL_MODEL_FM);
    options.optimizer = KL_SGD;
    options.table_optimizer = KL_FTRL;
    options.lr = 0.25, options.table_lr = 0.5, options.momentum = 0.8, options.nesterov = true;
    options.weight_decay = 0.125, options.l1 = 2, options.l2 = 3;
    assert_ok(make(&options, describe(&data, 1000, AMOUNTS, true), &hyperparams, &err));
    const kl_optimizer *weights = &hyperparams.groups[KL_GROUP_WEIGHTS],
                       *biases = &hyperparams.groups[KL_GROUP_BIASES],
                       *rows = &hyperparams.groups[KL_GROUP_TABLE];
    assert_true(weights->lr == 0.25 && weights->momentum == 0.8 && weights->nesterov &&
                weights->weight_decay == 0.125);
    assert_true(biases->lr == 0.25 && biases->momentum == 0.8 && biases->weight_decay == 0);
    assert_true(rows->lr == 0.5 && rows->l1 == 2 && rows->l2 == 3);
    for (int g = 0; g < KL_GROUPS; g++) assert_ok(kl_optimizer_check(&hyperparams.groups[g], &err));
}

static void test_the_tables_rate_follows_lr(void **state) {
    (void)state;
    kl_error err;
    described data;
    kl_hyperparams usual, hyperparams;
    const kl_columns *columns = describe(&data, 1000, AMOUNTS, true);
    kl_train_options options = for_model(KL_MODEL_LINEAR);
    assert_ok(make(&options, columns, &usual, &err));
    options.lr = usual.groups[KL_GROUP_WEIGHTS].lr / 4;
    assert_ok(make(&options, columns, &hyperparams, &err));
    assert_true(hyperparams.groups[KL_GROUP_TABLE].lr == usual.groups[KL_GROUP_TABLE].lr / 4);
    options.optimizer = KL_ADAGRAD;
    assert_ok(make(&options, columns, &hyperparams, &err));
    assert_true(hyperparams.groups[KL_GROUP_TABLE].lr == options.lr);
}

static void test_hidden_widths(void **state) {
    (void)state;
    static const char *const wrong[] = {",",
                                        "8,",
                                        ",8",
                                        "8,,4",
                                        "0",
                                        "-1",
                                        "8x4",
                                        "1.5",
                                        "65537",
                                        "99999999999999999999999",
                                        "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1"};
    kl_error err;
    kl_layers layers;
    assert_ok(kl_layers_parse("65536, 128,1", &layers, &err));
    assert_string_equal(kl_layers_text(&layers).text, "65536,128,1");
    for (size_t i = 0; i < KL_COUNT(wrong); i++)
        if (kl_layers_parse(wrong[i], &layers, &err) != KL_EINVAL || !strstr(err.text, "--hidden"))
            fail_msg("'%s' was not refused by name", wrong[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_task_follows_the_model_and_the_label),
        cmocka_unit_test(test_every_default_is_a_valid_setting),
        cmocka_unit_test(test_flags_reach_the_optimizers_that_use_them),
        cmocka_unit_test(test_the_tables_rate_follows_lr),
        cmocka_unit_test(test_hidden_widths),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
