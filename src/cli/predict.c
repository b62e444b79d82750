/* predict.c: `kilter predict`: one prediction a line, from the model file alone. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/utf8.h"
#include "cli/csv_output.h"
#include "cli/data_flags.h"
#include "cli/model_operands.h"
#include "data/dataset/sequential_scan.h"
#include "data/schema/positive_class.h"

static const kl_help help = {
    .usage = "kilter predict DIR DATA... [flags]",
    .about =
        "Prints one prediction a line, in input order: a regression's value; with two classes, the "
        "probability\n"
        "of the positive one; with more, the most likely class. DIR is a job's folder, or its model file.\n"
        "Columns are found by name, and the label may be absent. The DATA - is standard input.\n"
        "A record that --skip-bad skips gets an empty line, or in CSV a row of empty cells.\n",
    .examples = "  kilter predict job new-houses.csv > prices.txt\n"
                "  kilter predict job new-houses.csv --keep id,town > prices.csv\n"
                "  zcat clicks.csv.gz | kilter predict job/model.safetensors -\n",
};

typedef struct {
    kl_data_options files;
    const char *positive, *keep;
    bool csv, verbatim;
} predict_request;

static const kl_flag predict_flags[] = {
    {"positive", KL_FLAG_TEXT, offsetof(predict_request, positive), "CLASS",
     "print this class's probability (default: as in training)", 0, 0},
    {"csv", KL_FLAG_SWITCH, offsetof(predict_request, csv), NULL,
     "print CSV with a header: the prediction and, with more than two classes, the probability of each", 0,
     0},
    {"keep", KL_FLAG_NAMES, offsetof(predict_request, keep), "A,B",
     "print that CSV, with these columns of the data first", 0, 0},
    {"verbatim", KL_FLAG_SWITCH, offsetof(predict_request, verbatim), NULL,
     "in the CSV, put no apostrophe before a cell that a spreadsheet would run as a formula", 0, 0},
    {0},
};

#define NO_CLASS SIZE_MAX

enum {
    PART_RECORDS = 256,
    LINE_COST_BYTES = 1024
}; /* Printing a number takes as long as reading this much. */

/* The lines of PART_RECORDS records of the batch, which one thread makes. */
typedef struct {
    kl_buf text;
    KL_LIST(double) predictions;
    uint64_t formulas;
} part;

typedef struct {
    kl_batch_predictor predictor;
    kl_scan *scan;
    size_t class; /* The one whose probability is printed, or NO_CLASS. */
    bool csv;
    kl_csv_style style;
    kl_strings keep;
    /* Whether each kept column has had a value. In formats whose records name their own columns, nothing else
     * shows a misspelt name. */
    bool *filled;
    uint64_t records;
    uint32_t count;   /* The records of the batch. */
    uint64_t skipped; /* The bad records whose lines were printed with earlier batches. */
    part parts[KL_MAX_THREADS];
} printer;

/* Returns the number of columns of probabilities. */
static uint32_t listed_classes(const printer *p) {
    uint32_t classes = p->predictor.model->objective.classes;
    return p->csv && classes > 2 ? classes : 0;
}

/* Unless the output is a terminal, a class is printed exactly as spelt. Only line breaks are escaped, as they
 * would shift all later lines. */
static void write_bare_class(const char *text, bool to_terminal, kl_buf *out) {
    for (kl_character c; *text; text += c.size_bytes) {
        c = kl_first_character(text);
        if (to_terminal && !c.is_printable)
            kl_write_u8(out, *text == '\t' ? ' ' : '?');
        else if (*text == '\n' || *text == '\r')
            kl_write_bytes(out, *text == '\n' ? "\\n" : "\\r", 2);
        else
            kl_write_bytes(out, text, c.size_bytes);
    }
}

/* Writes a usual probability as "%.9g" would, several times as fast. Returns false for any other number, and
 * for one so near the middle of two roundings that the product's own error might decide. */
static bool write_probability(double value, kl_buf *out) {
    static const double scales[] = {1e9, 1e10, 1e11, 1e12};
    if (!(value >= 1e-4 && value < 1)) return false;
    size_t zeros = (size_t)(value < 1e-1) + (value < 1e-2) + (value < 1e-3), size = 2 + zeros + 9;
    double scaled = value * scales[zeros];
    uint32_t digits = (uint32_t)(scaled + 0.5);
    if (fabs(scaled - digits) > 0.4999 || digits <= 100000000 || digits > 999999999) return false;
    char text[] = "0.000000000000";
    for (size_t at = size; digits; digits /= 10) text[--at] = (char)('0' + digits % 10);
    while (text[size - 1] == '0') size--;
    kl_write_bytes(out, text, size);
    return true;
}

static void write_number(const kl_loss *objective, double value, kl_buf *out) {
    if (objective->classes && write_probability(value, out)) return;
    char text[32];
    kl_write_bytes(out, text, (size_t)snprintf(text, sizeof text, "%.*g", kl_loss_digits(objective), value));
}

static void write_record(const printer *p, uint32_t record, part *to) {
    const kl_predictor *model = p->predictor.model;
    const kl_loss *objective = &model->objective;
    const float *outputs = p->predictor.outputs.at + (size_t)record * kl_loss_outputs(objective);
    kl_text kept = kl_scan_kept(p->scan, record);
    for (size_t k = 0; k < p->keep.count; k++) {
        to->formulas += kl_csv_write_cell(&to->text, kl_next_kept_cell(&kept), p->style);
        kl_write_u8(&to->text, ',');
    }
    bool first_of_two = objective->classes == 2 && !p->class;
    kl_loss_predictions(objective, first_of_two ? &(float){-*outputs} : outputs, to->predictions.at);
    if (objective->classes <= 2 || p->class != NO_CLASS) {
        write_number(objective, to->predictions.at[objective->classes > 2 ? p->class : 0], &to->text);
    } else {
        const char *name = model->columns.label.classes.at[kl_loss_class(objective, outputs)].text;
        if (p->csv)
            to->formulas += kl_csv_write_cell(&to->text, kl_text_of(name), p->style);
        else
            write_bare_class(name, p->style.to_terminal, &to->text);
    }
    for (uint32_t c = 0; c < listed_classes(p); c++) {
        kl_write_u8(&to->text, ',');
        write_number(objective, to->predictions.at[c], &to->text);
    }
    kl_write_u8(&to->text, '\n');
}

/* Writes a line for each bad record that was skipped just before this one of the batch, or after its last. */
static void write_skipped(const printer *p, uint32_t record, kl_buf *out) {
    size_t commas = p->keep.count + listed_classes(p);
    uint64_t before = record ? kl_scan_skipped(p->scan, record - 1) : p->skipped;
    for (uint64_t n = kl_scan_skipped(p->scan, record) - before; n; n--) {
        for (size_t i = 0; i < commas; i++) kl_write_u8(out, ',');
        /* Readers of CSV pass over an empty line. */
        kl_buf_printf(out, "%s\n", p->csv && !commas ? "\"\"" : "");
    }
}

static void write_part(void *context, uint32_t item, uint32_t thread_index) {
    (void)thread_index;
    printer *p = context;
    part *to = &p->parts[item];
    to->text.failed |= !kl_list_reserve(&to->predictions, p->predictor.model->network.arch.outputs);
    for (uint32_t r = item * PART_RECORDS;
         !to->text.failed && r < KL_MIN(p->count, (item + 1) * PART_RECORDS); r++) {
        write_skipped(p, r, &to->text);
        write_record(p, r, to);
    }
}

static kl_code write_header(const printer *p, kl_buf *out, kl_error *err) {
    kl_buf name = {0};
    for (size_t k = 0; k < p->keep.count; k++) {
        kl_csv_write_cell(out, kl_text_of(p->keep.at[k]), p->style);
        kl_write_u8(out, ',');
    }
    kl_buf_printf(out, "prediction");
    for (uint32_t c = 0; c < listed_classes(p); c++) {
        name.size = 0;
        kl_buf_printf(&name, "probability_%s", p->predictor.model->columns.label.classes.at[c].text);
        kl_write_u8(out, ',');
        kl_csv_write_cell(out, kl_text_of(kl_buf_text(&name)), p->style);
    }
    kl_write_u8(out, '\n');
    kl_code rc = name.failed ? kl_fail_memory(err) : KL_OK;
    kl_buf_free(&name);
    return rc;
}

static kl_code print_batch(printer *p, const kl_batch *batch, kl_error *err) {
    if (kl_batch_predictor_run(&p->predictor, batch, err)) return err->code;
    p->count = batch->count;
    p->records += batch->count;
    for (uint32_t r = 0; r < p->count; r++) {
        kl_text kept = kl_scan_kept(p->scan, r);
        for (size_t k = 0; k < p->keep.count; k++) p->filled[k] |= kl_next_kept_cell(&kept).size > 0;
    }
    kl_thread_pool_for(p->predictor.pool, (p->count + PART_RECORDS - 1) / PART_RECORDS,
                       (uint64_t)p->count * LINE_COST_BYTES, write_part, p);
    write_skipped(p, p->count, &p->parts[KL_COUNT(p->parts) - 1].text);
    p->skipped = kl_scan_skipped(p->scan, p->count);
    for (size_t i = 0; i < KL_COUNT(p->parts); i++) {
        kl_buf *text = &p->parts[i].text;
        if (text->failed) return kl_fail_memory(err);
        if (text->size) fwrite(text->data, 1, text->size, stdout);
        text->size = 0;
    }
    return fflush(stdout) || ferror(stdout) ? kl_fail(err, KL_EIO, errno, "write to standard output") : KL_OK;
}

/* The header goes out with the first batch, so data that cannot be read prints nothing. */
static kl_code print_all(printer *p, kl_error *err) {
    if (p->csv && write_header(p, &p->parts->text, err)) return err->code;
    uint32_t limit = KL_MIN(p->predictor.batch_size, KL_COUNT(p->parts) * PART_RECORDS);
    kl_batch batch;
    do {
        if (kl_scan_next(p->scan, limit, &batch, err) || print_batch(p, &batch, err)) return err->code;
    } while (batch.count);
    for (size_t k = 0; p->records && k < p->keep.count; k++)
        if (!p->filled[k])
            kl_logf(&kl_cli_log, "warning: --keep: no record has a value in column '%s'; check its name",
                    p->keep.at[k]);
    unsigned long long formulas = 0;
    for (size_t i = 0; i < KL_COUNT(p->parts); i++) formulas += p->parts[i].formulas;
    if (formulas)
        kl_logf(&kl_cli_log,
                "put an apostrophe before %llu cell%s that a spreadsheet would run as a formula; --verbatim "
                "leaves it out",
                formulas, formulas == 1 ? "" : "s");
    return KL_OK;
}

/* Says whose probability is printed, unless the labels are 0 and 1 and it is that of 1. */
static kl_code choose_class(printer *p, const char *positive, kl_error *err) {
    const kl_predictor *model = p->predictor.model;
    p->class = model->objective.classes == 2 ? 1 : NO_CLASS;
    if (positive && !model->objective.classes)
        return kl_fail(err, KL_EINVAL, 0, "--positive names a class, and this model is a regression");
    if (positive) return kl_class_find(&model->columns, positive, &p->class, err);
    const kl_class *classes = model->columns.label.classes.at;
    if (p->class != NO_CLASS && (strcmp(classes[1].text, "1") != 0 || classes[0].value > 1))
        kl_logf(&kl_cli_log, "each line is the probability of '%s', not of '%s'; --positive chooses",
                classes[1].text, classes[0].text);
    return KL_OK;
}

static kl_code split_names(const char *list, kl_strings *out, kl_error *err) {
    for (kl_text rest = kl_text_of(list ? list : ""), name; rest.size;) {
        kl_text_split(rest, ',', &name, &rest);
        while (name.size && *name.at == ' ') name.at++, name.size--;
        if (!kl_strings_add(out, kl_path_of("%.*s", (int)name.size, name.at).text))
            return kl_fail_memory(err);
        if (kl_text_is(name, "prediction"))
            return kl_fail(err, KL_EINVAL, 0,
                           "--keep: the output has its own column 'prediction'; rename the data's");
    }
    return KL_OK;
}

static kl_code start(printer *p, const kl_strings *operands, predict_request *r, kl_error *err) {
    if (r->verbatim && !p->csv) return kl_fail(err, KL_EINVAL, 0, "--verbatim needs --keep or --csv");
    if (split_names(r->keep, &p->keep, err) ||
        kl_cli_open_model(&help, operands, &p->predictor, &r->files, err) ||
        choose_class(p, r->positive, err))
        return kl_error_code(err);
    if (!(p->filled = calloc(p->keep.count + 1, sizeof *p->filled))) return kl_fail_memory(err);
    kl_scan_options how = {.labels = KL_LABELS_UNUSED,
                           .keep = (const char *const *)p->keep.at,
                           .keep_count = p->keep.count,
                           .prompt = true};
    return kl_scan_start(&r->files, &p->predictor.model->columns, how, &p->scan, err);
}

static kl_code predict(const kl_strings *operands, predict_request *r, kl_error *err) {
    printer p = {.csv = r->csv || r->keep,
                 .style = {.to_terminal = isatty(STDOUT_FILENO), .verbatim = r->verbatim}};
    kl_code rc = start(&p, operands, r, err);
    if (!rc) rc = print_all(&p, err);
    kl_scan_close(p.scan);
    kl_batch_predictor_close(&p.predictor);
    kl_strings_free(&p.keep);
    free(p.filled);
    for (size_t i = 0; i < KL_COUNT(p.parts); i++) {
        kl_buf_free(&p.parts[i].text);
        free(p.parts[i].predictions.at);
    }
    return rc;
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
