/* explain.c: `kilter explain`: the columns and values that a saved model relies on. */
#include "base/json.h"
#include "cli/data_flags.h"
#include "cli/model_operands.h"
#include "models/importance.h"

static const kl_help help = {
    .usage = "kilter explain DIR DATA... [flags]",
    .about = "Shows what a saved model relies on. A column's importance is the rise in the loss when its "
             "cells are\n"
             "shuffled. A value's effect is how much higher the prediction is with it than with a random "
             "record's.\n"
             "DIR is a job's folder, or its model file. The data needs labels, and should not be the "
             "training data.\n",
    .examples = "  kilter explain job test.csv\n"
                "  kilter explain job test.csv --values 20 --json\n",
};

typedef struct {
    kl_data_options files;
    kl_explain_limits limits;
    bool json;
} explain_request;

static const kl_flag explain_flags[] = {
    {"values", KL_FLAG_U32, offsetof(explain_request, limits.values), "N",
     "how many of each column's strongest values to name (default 5)", 0, 0},
    {"records", KL_FLAG_U32, offsetof(explain_request, limits.records), "N",
     "the most records to sample from the data (default 50000)", 2, 0},
    {"test-label", KL_FLAG_TEXT, offsetof(explain_request, files.label), "FILE",
     "the label file of IDX images", 0, 0},
    {"json", KL_FLAG_SWITCH, offsetof(explain_request, json), NULL, "print one JSON object", 0, 0},
    {0},
};

static void print_values(const char *column, const json_t *values) {
    size_t i;
    const json_t *value;
    if (!json_array_size(values)) return;
    kl_cli_print("%s", "");
    kl_cli_print("    effect  records  %s", column);
    json_array_foreach(values, i, value) {
        const char *name = kl_json_get_text(value, "value"), *class = kl_json_get_text(value, "class");
        kl_cli_print("%+10.4g %8lld  %s%s%s", kl_json_get_real(value, "effect"),
                     (long long)kl_json_get_integer(value, "records"), *name ? name : "(empty)",
                     *class ? ", for the class " : "", class);
    }
}

static void print_explanation(json_t *found) {
    bool classes = json_object_get(found, "logloss");
    const char *column;
    json_t *value;
    kl_cli_print("The %s is %.4g on %lld records. Shuffling a column adds this to it:",
                 classes ? "log loss" : "MSE", kl_json_get_real(found, classes ? "logloss" : "mse"),
                 (long long)kl_json_get_integer(found, "records"));
    json_object_foreach(json_object_get(found, "importance"), column, value) {
        kl_cli_print("%10.4g  %s", json_number_value(value), column);
    }
    json_object_foreach(json_object_get(found, "values"), column, value) print_values(column, value);
}

static kl_code explain(const kl_strings *operands, explain_request *r, kl_error *err) {
    kl_batch_predictor predictor;
    json_t *found = NULL;
    kl_code rc = kl_cli_open_model(&help, operands, &predictor, &r->files, err);
    if (!rc) rc = kl_explain(&predictor, &r->files, r->limits, &found, err);
    if (!rc && r->json)
        kl_cli_print_json(json_incref(found));
    else if (!rc)
        print_explanation(found);
    json_decref(found);
    kl_batch_predictor_close(&predictor);
    return rc;
}

int kl_command_explain(int argc, char **argv) {
    explain_request request = {.files.log = kl_cli_log, .limits = {.records = 50000, .values = 5}};
    const kl_flag_group groups[] = {{"Flags", explain_flags, &request, NULL},
                                    {"How the data is read", kl_file_flags, &request.files, NULL}};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status) &&
        explain(&arguments.operands, &request, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
