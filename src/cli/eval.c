/* eval.c: `kilter eval`: how well a saved model does on labelled data. */
#include "base/json.h"
#include "cli/data_flags.h"
#include "cli/model_operands.h"
#include "models/evaluate_files.h"

static const kl_help help = {
    .usage = "kilter eval DIR DATA... [flags]",
    .about = "Measures a saved model on labelled data: its loss beside a constant prediction's and, with two "
             "classes,\n"
             "AUC, PR-AUC and calibration. It also shows how much of each column the model has never seen.\n"
             "DIR is a job's folder, or its model file. If the model was trained with weights, the data's "
             "count here too.\n",
    .examples = "  kilter eval job tuesday.csv\n"
                "  kilter eval job searches.parquet --group query --json\n",
};

typedef struct {
    kl_data_options files;
    const char *group;
    bool json;
} eval_request;

static const kl_flag eval_flags[] = {
    {"group", KL_FLAG_TEXT, offsetof(eval_request, group), "COLUMN",
     "also measure AUC and NDCG among the records that share its value", 0, 0},
    {"test-label", KL_FLAG_TEXT, offsetof(eval_request, files.label), "FILE", "the label file of IDX images",
     0, 0},
    {"json", KL_FLAG_SWITCH, offsetof(eval_request, json), NULL, "print one JSON object", 0, 0},
    {0},
};

static void print_figure(const char *title, const json_t *value, const char *remark) {
    if (json_is_number(value))
        kl_cli_print(*remark ? "%-13s %-11.6g %s" : "%-13s %.6g%s", title, json_number_value(value), remark);
    else if (value)
        kl_cli_print("%-13s undefined", title);
}

static void print_loss(const json_t *figures, const char *title, const char *key) {
    double constant = kl_json_get_real(figures, kl_path_of("constant_%s", key).text);
    print_figure(title, json_object_get(figures, key),
                 kl_path_of("a constant prediction: %.6g", constant).text);
}

static void print_groups(const json_t *groups, const char *title, const char *key) {
    long long counted = kl_json_get_integer(groups, kl_path_of("%s_groups", key).text);
    print_figure(
        title, json_object_get(groups, key),
        kl_path_of("in %lld of %lld groups", counted, (long long)kl_json_get_integer(groups, "groups")).text);
}

static void print_calibration(const json_t *calibration) {
    size_t i;
    const json_t *bin;
    kl_cli_print("%s", "");
    kl_cli_print("calibration   predicted   observed");
    json_array_foreach(json_object_get(calibration, "bins"), i, bin) {
        kl_cli_print("  %5.1f%%      %-11.4g %.4g", 100 * kl_json_get_real(bin, "share"),
                     kl_json_get_real(bin, "predicted"), kl_json_get_real(bin, "observed"));
    }
    kl_cli_print("  all         %-11.4g %.4g", kl_json_get_real(calibration, "predicted"),
                 kl_json_get_real(calibration, "observed"));
}

static void print_figures(json_t *figures) {
    kl_cli_print("%-13s %lld", "records", (long long)kl_json_get_integer(figures, "records"));
    if (json_object_get(figures, "positive"))
        kl_cli_print("%-13s %s", "positive", kl_json_get_text(figures, "positive"));
    print_loss(figures, "MSE", "mse");
    print_loss(figures, "log loss", "logloss");
    print_figure("accuracy", json_object_get(figures, "accuracy"), "");
    if (json_object_get(figures, "positive") && !json_object_get(figures, "auc"))
        kl_cli_print("%-13s undefined, as the records are all of one class", "AUC");
    print_figure("AUC", json_object_get(figures, "auc"), "");
    print_figure("PR-AUC", json_object_get(figures, "pr_auc"), "");
    print_groups(json_object_get(figures, "by_group"), "group AUC", "auc");
    print_groups(json_object_get(figures, "by_group"), "group NDCG", "ndcg");
    if (json_object_get(figures, "calibration")) print_calibration(json_object_get(figures, "calibration"));
    const char *name;
    json_t *unseen = json_object_get(figures, "unseen"), *share;
    if (!json_object_size(unseen)) return;
    kl_cli_print("%s", "");
    kl_cli_print("values that the model has not seen");
    json_object_foreach(unseen, name, share)
        kl_cli_print("  %5.1f%%      %s", 100 * json_number_value(share), name);
}

static kl_code evaluate(const kl_strings *operands, eval_request *r, kl_error *err) {
    kl_batch_predictor predictor;
    json_t *figures = NULL;
    kl_code rc = kl_cli_open_model(&help, operands, &predictor, &r->files, err);
    if (!rc) rc = kl_evaluate_files(&predictor, &r->files, r->group, &figures, err);
    if (!rc && r->json)
        kl_cli_print_json(json_incref(figures));
    else if (!rc)
        print_figures(figures);
    json_decref(figures);
    kl_batch_predictor_close(&predictor);
    return rc;
}

int kl_command_eval(int argc, char **argv) {
    eval_request request = {.files.log = kl_cli_log};
    const kl_flag_group groups[] = {{"Flags", eval_flags, &request, NULL},
                                    {"How the data is read", kl_file_flags, &request.files, NULL}};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status) &&
        evaluate(&arguments.operands, &request, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
