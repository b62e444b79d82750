/* predict.c: `kilter predict`: one prediction a line, from the model file alone. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/data_flags.h"
#include "cli/k8s_job.h"
#include "data/dataset/sequential_scan.h"
#include "data/schema/positive_class.h"
#include "models/exp_log.h"
#include "models/predictor.h"

static const kl_help help = {
    .usage = "kilter predict DIR DATA... [flags]",
    .about =
        "Prints one prediction a line, in input order: a regression's value; with two classes, the "
        "probability\n"
        "of the positive one; with more, the most likely class. DIR is a job's folder, or its model file.\n"
        "Columns are found by name, and the label may be absent. The DATA - is standard input.\n"
        "A record that --skip-bad skips gets an empty line.\n",
    .examples = "  kilter predict job new-houses.csv > prices.txt\n"
                "  zcat clicks.csv.gz | kilter predict job/model.safetensors -\n",
};

typedef struct {
    kl_data_options files;
    const char *positive;
    size_t class; /* The one whose probability is printed, or NO_CLASS. */
} predict_request;

#define NO_CLASS SIZE_MAX

static const kl_flag predict_flags[] = {
    {"positive", KL_FLAG_TEXT, offsetof(predict_request, positive), "CLASS",
     "print this class's probability (default: as in training)", 0, 0},
    {0},
};

/* Unless the output is a terminal, a class is printed exactly as spelt. Only line breaks are escaped, as they
 * would shift all later lines. */
static void print_class(const char *text, bool to_terminal) {
    if (to_terminal) {
        kl_cli_print("%s", text);
        return;
    }
    for (; *text; text++) {
        if (*text == '\n' || *text == '\r')
            fputs(*text == '\n' ? "\\n" : "\\r", stdout);
        else
            putchar(*text);
    }
    putchar('\n');
}

static double probability_of(const kl_loss *objective, const float *outputs, size_t class) {
    if (objective->classes == 2) return kl_loss_value(objective, &(float){class ? *outputs : -*outputs});
    double largest = outputs[kl_loss_class(objective, outputs)], sum = 0;
    for (uint32_t c = 0; c < objective->classes; c++) sum += kl_exp(outputs[c] - largest);
    return kl_exp(outputs[class] - largest) / sum;
}

static void print_prediction(const kl_predictor *predictor, size_t class, size_t record, bool to_terminal) {
    const kl_loss *objective = &predictor->objective;
    const float *outputs = predictor->network.outputs + record * kl_loss_outputs(objective);
    if (objective->classes && class == NO_CLASS)
        print_class(predictor->columns.label.classes.at[kl_loss_class(objective, outputs)].text, to_terminal);
    else
        printf("%.*g\n", kl_loss_digits(objective),
               objective->classes ? probability_of(objective, outputs, class)
                                  : kl_loss_value(objective, outputs));
}

/* Says whose probability is printed, unless the labels are 0 and 1 and it is that of 1. */
static kl_code choose_class(const kl_predictor *predictor, predict_request *r, kl_error *err) {
    const kl_columns *columns = &predictor->columns;
    r->class = predictor->objective.classes == 2 ? 1 : NO_CLASS;
    if (r->positive && !predictor->objective.classes)
        return kl_fail(err, KL_EINVAL, 0, "--positive names a class, and this model is a regression");
    if (r->positive) return kl_class_find(columns, r->positive, &r->class, err);
    const kl_class *classes = columns->label.classes.at;
    if (r->class != NO_CLASS && (strcmp(classes[1].text, "1") != 0 || classes[0].value > 1))
        kl_logf(&kl_cli_log, "each line is the probability of '%s', not of '%s'; --positive chooses",
                classes[1].text, classes[0].text);
    return KL_OK;
}

static void print_skipped(const kl_scan *scan, uint32_t before, uint64_t *printed) {
    for (uint64_t skipped = kl_scan_skipped(scan, before); *printed < skipped; ++*printed) putchar('\n');
}

static kl_code print_all(kl_predictor *predictor, size_t class, kl_scan *scan, kl_error *err) {
    bool to_terminal = isatty(STDOUT_FILENO);
    uint32_t batch_size = kl_prediction_batch_size(&predictor->network.arch, &predictor->columns);
    uint64_t skipped = 0;
    kl_batch batch;
    do {
        if (kl_scan_next(scan, batch_size, &batch, err)) return err->code;
        if (batch.count && kl_predictor_run(predictor, &batch, err)) return err->code;
        for (uint32_t r = 0; r < batch.count; r++) {
            print_skipped(scan, r, &skipped);
            print_prediction(predictor, class, r, to_terminal);
        }
        print_skipped(scan, batch.count, &skipped);
        if (fflush(stdout)) return kl_fail(err, KL_EIO, errno, "write to standard output");
    } while (batch.count);
    return KL_OK;
}

static kl_code predict(const kl_strings *operands, predict_request *r, kl_error *err) {
    if (operands->count < 2)
        return kl_fail(err, KL_EINVAL, 0, "name a finished job and the data: %s", help.usage);
    if (kl_cli_need_folder(operands->at[0], err)) return err->code;
    r->files.paths = (const char *const *)operands->at + 1;
    r->files.path_count = operands->count - 1;
    kl_predictor predictor;
    kl_scan *scan = NULL;
    bool failed = kl_predictor_open(&predictor, operands->at[0], err) || choose_class(&predictor, r, err) ||
                  kl_scan_start(&r->files, &predictor.columns, KL_LABELS_UNUSED, &scan, err) ||
                  print_all(&predictor, r->class, scan, err);
    kl_scan_close(scan);
    kl_predictor_close(&predictor);
    return failed ? err->code : KL_OK;
}

int kl_command_predict(int argc, char **argv) {
    predict_request request = {.files.log = kl_cli_log};
    const kl_flag_group groups[] = {{"Flags", predict_flags, &request, NULL},
                                    {"How the data is read", kl_file_flags, &request.files, NULL}};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status) &&
        predict(&arguments.operands, &request, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
