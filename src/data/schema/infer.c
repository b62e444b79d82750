#include "data/schema/infer.h"

#include <math.h>
#include <stdlib.h>

#include "base/flags.h"
#include "data/schema/record_encoding.h"

enum {
    SAMPLE_ROWS = 10000,
    SAMPLE_CELLS = 1 << 20,
    LEAST_ROWS = 2000,
    FEW_CATEGORIES = 64,
    LONGEST_CATEGORY = 100,
    REMARKS_LISTED = 5
};

/* What the rows show of one column. */
typedef struct {
    uint64_t numbers, texts;
    uint32_t width; /* The number of values in the first row that had any. */
    bool ragged, reals, pairs, pixels;
    bool named_categorical;
    kl_strings categories; /* The first few values that are words. */
} column_evidence;

typedef struct {
    kl_row_pass rows;
    kl_read_progress progress;
    kl_columns *columns;
    KL_LIST(column_evidence) evidence;
    kl_encoding encoding; /* If the first file names its columns, this matches later files to them. */
    kl_names names;       /* Otherwise this has the names that records have used. */
    bool started, unordered, unlabelled, label_classes;
    int32_t label;
    kl_buf label_name, scratch;
} inferrer;

static bool add_column(inferrer *in, kl_text name) {
    char *copy = strdup(kl_text_normalise(name, &in->scratch).at);
    if (copy && kl_list_push(&in->evidence, (column_evidence){0}) &&
        kl_list_push(&in->columns->list, (kl_column){.name = copy, .width = 1}))
        return true;
    free(copy);
    return false;
}

static kl_code start(inferrer *in, const kl_source *source, kl_error *err) {
    in->started = true;
    in->label = source->label;
    in->label_classes = source->label_classes;
    for (size_t i = 0; i < source->names.count; i++) {
        if (!add_column(in, kl_text_of(source->names.at[i]))) return kl_fail_memory(err);
        in->evidence.at[i].named_categorical = source->categorical_from && i >= source->categorical_from;
        in->evidence.at[i].pairs = source->sparse_from && i >= source->sparse_from;
        if (!kl_names_add(&in->names, kl_text_of(source->names.at[i]), i)) return kl_fail_memory(err);
    }
    if (!source->names.count) return KL_OK;
    if (kl_encoding_make(in->columns, KL_PURPOSE_INSPECT, KL_LABELS_OPTIONAL, &in->encoding, err))
        return kl_error_code(err);
    kl_encoding_inform(&in->encoding, &in->rows.pass.settings);
    return KL_OK;
}

static kl_code opened(void *context, kl_source *source, kl_error *err) {
    inferrer *in = context;
    if (!in->started && start(in, source, err)) return kl_error_code(err);
    if (in->encoding.columns) return kl_encoding_bind(&in->encoding, source, err);
    if (!source->names.count) return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "%s is not of the format of the files before it: leave it out, or convert it",
                   source->path);
}

/* Categories are noted only in the first LEAST_ROWS rows, which every run examines, because a model's bytes
 * depend on them. */
static void note_category(inferrer *in, column_evidence *e, kl_text text) {
    double value;
    if (in->progress.records > LEAST_ROWS || e->categories.count == FEW_CATEGORIES ||
        text.size > LONGEST_CATEGORY || kl_number_read(text, KL_MARK_EITHER, &value) != KL_NUMBER_TEXT)
        return;
    text = kl_text_normalise(text, &in->scratch);
    for (size_t i = 0; i < e->categories.count; i++)
        if (!strcmp(e->categories.at[i], text.at)) return;
    if (!kl_strings_add(&e->categories, text.at)) in->scratch.failed = true;
}

static void observe(inferrer *in, column_evidence *e, const kl_cell *cells, size_t count, kl_mark mark) {
    size_t width = cells->kind == KL_CELL_PIXELS ? cells->text.size : count;
    if (!e->width) e->width = (uint32_t)width;
    e->ragged |= width != e->width;
    for (const kl_cell *cell = cells; cell < cells + count; cell++) {
        double value;
        kl_reading reading = cell->kind == KL_CELL_TEXT     ? kl_number_read(cell->text, mark, &value)
                             : cell->kind == KL_CELL_STRING ? KL_NUMBER_TEXT
                                                            : KL_NUMBER;
        e->numbers += reading == KL_NUMBER || reading == KL_NUMBER_AMBIGUOUS;
        e->texts += reading == KL_NUMBER_TEXT;
        e->reals |= cell->kind == KL_CELL_REAL;
        e->pairs |= cell->kind == KL_CELL_PAIR;
        e->pixels |= cell->kind == KL_CELL_PIXELS;
        if (reading == KL_NUMBER_TEXT) note_category(in, e, cell->text);
    }
}

static kl_code add_names(inferrer *in, const kl_source *source, const kl_row *row, kl_error *err) {
    for (size_t i = 0; !in->encoding.columns && i < row->names.count; i++) {
        if (kl_names_find_exact(&in->names, row->names.at[i]) >= 0) continue;
        if (in->evidence.count == KL_MAX_COLUMNS)
            return kl_fail(err, KL_EDATA, 0, "%s has more than the limit of %d columns", source->path,
                           KL_MAX_COLUMNS);
        if (!kl_names_add(&in->names, row->names.at[i], in->evidence.count) ||
            !add_column(in, row->names.at[i]))
            return kl_fail_memory(err);
    }
    if (row->label_name.at && !in->label_name.size) kl_text_normalise(row->label_name, &in->label_name);
    return KL_OK;
}

static kl_code observe_row(inferrer *in, kl_error *err) {
    const kl_row *row = &in->rows.row;
    const kl_source *source = in->rows.block.source;
    if (add_names(in, source, row, err)) return kl_error_code(err);
    for (size_t i = 0, count; i < row->cells.count; i += count) {
        const kl_cell *cells = &row->cells.at[i];
        int32_t place = source->binding ? source->binding[cells->column]
                                        : kl_names_find(&in->names, row->names.at[cells->column]);
        count = kl_row_run(row, i);
        if (place >= 0) observe(in, &in->evidence.at[place], cells, count, source->mark);
    }
    return KL_OK;
}

static bool shows_every_column(const inferrer *in) {
    for (size_t i = 0; i < in->evidence.count; i++) {
        const column_evidence *e = &in->evidence.at[i];
        if (!e->numbers && !e->texts && !e->named_categorical && !e->pairs) return false;
    }
    return in->evidence.count > 0;
}

static kl_code observe_rows(inferrer *in, uint64_t least_rows, kl_inference *out, kl_error *err) {
    kl_skips skips = {0}; /* It words the error for data that has no good row. */
    kl_error first_bad = {0};
    uint64_t cells = 0, good = 0;
    for (uint64_t check_at = least_rows;; out->rows++) {
        if (out->rows >= LEAST_ROWS && (out->rows >= SAMPLE_ROWS || cells >= SAMPLE_CELLS) &&
            out->rows >= check_at) {
            if (shows_every_column(in) && good) return KL_OK;
            if (!good) break;
            check_at = out->rows + SAMPLE_ROWS;
        }
        bool got;
        const kl_row *row = &in->rows.row;
        /* A damaged file is not reported here. The pass that reads the records meets the same failure, and
         * first reports any bad record before it. */
        if (kl_row_pass_next(&in->rows, &got, err)) return good && err->code == KL_EDATA ? KL_OK : err->code;
        if ((out->complete = !got)) break;
        const kl_source *source = in->rows.block.source;
        if (!out->rows) in->unlabelled = source->unlabelled, in->unordered = source->unordered;
        if (row->lost && !first_bad.code)
            kl_skips_add(&skips, source, row->line, row->offset, row->lost, row->problem, &first_bad);
        if (row->lost) continue;
        good++;
        kl_progress_add(&in->progress, "looked at, to tell numbers from categories");
        cells += row->cells.count;
        if (observe_row(in, err)) return kl_error_code(err);
    }
    if (good) return KL_OK;
    return first_bad.code ? (*err = first_bad).code : kl_input_fail_empty(in->rows.pass.input, err);
}

static kl_column_kind kind_from(const column_evidence *e) {
    if (e->pairs) return KL_COLUMN_SPARSE;
    if (e->pixels) return KL_COLUMN_PIXELS;
    /* A few words among numbers are bad records. Many mean that the column holds codes, such as V27 beside
     * 250.01. */
    bool nearly_all = e->texts * 99 <= e->numbers || (e->texts <= 50 && e->texts * 9 <= e->numbers) ||
                      (e->texts <= 2 && e->numbers > e->texts * e->texts);
    bool lists_of_ids = e->ragged && !e->reals;
    return e->numbers && nearly_all && !lists_of_ids && !e->named_categorical ? KL_COLUMN_NUMERIC
                                                                              : KL_COLUMN_CATEGORICAL;
}

static bool is_amount(const char *text) { /* It matches $1.50 and 12%, for example. */
    return strpbrk(text, "0123456789") && strpbrk(text, "$%\xe2\xc2") &&
           !text[strspn(text, "0123456789.,+- $%\xe2\x82\xac\xc2\xa3")];
}

static void remark_on(const kl_column *column, const column_evidence *e, kl_buf *remarks, size_t *listed) {
    kl_excerpt name = kl_excerpt_of(kl_text_of(column->name));
    if (e->numbers > e->texts && e->texts && !e->named_categorical && e->categories.count &&
        (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(
            remarks,
            "column '%s' is mostly numbers, but is read as categories because of cells such as '%s'\n",
            name.text, kl_excerpt_of(kl_text_of(e->categories.at[0])).text);
    if (e->categories.count > 1 && is_amount(e->categories.at[0]) && is_amount(e->categories.at[1]) &&
        !e->named_categorical && (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(
            remarks, "column '%s' is read as categories; for numbers, take the unit off cells such as '%s'\n",
            name.text, kl_excerpt_of(kl_text_of(e->categories.at[0])).text);
    uint64_t hashes[FEW_CATEGORIES];
    for (size_t i = 0; e->categories.count < FEW_CATEGORIES && i < e->categories.count; i++) {
        kl_text text = kl_text_of(e->categories.at[i]);
        hashes[i] = kl_text_loose_hash(text);
        for (size_t j = 0; j < i; j++) {
            if (hashes[j] != hashes[i]) continue;
            kl_text earlier = kl_text_of(e->categories.at[j]);
            if ((*listed)++ < REMARKS_LISTED)
                kl_buf_printf(remarks,
                              "column '%s' has both '%s' and '%s': they differ only in letter case or "
                              "punctuation, but are two categories\n",
                              name.text, kl_excerpt_of(earlier).text, kl_excerpt_of(text).text);
        }
    }
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const kl_column *)a)->name, ((const kl_column *)b)->name);
}

/* Until the columns are placed, `first` holds the index of a column's evidence, which survives sorting. */
static void give_kinds(inferrer *in) {
    kl_columns *columns = in->columns;
    for (size_t i = 0; i < in->evidence.count; i++) {
        kl_column *column = &columns->list.at[i];
        column->first = (uint32_t)i;
        bool row_numbers = !column->name[0];
        column->kind = row_numbers ? KL_COLUMN_IGNORED : kind_from(&in->evidence.at[i]);
    }
    /* A tf.train.Example's features come in any order, so sorting makes the columns independent of the
     * writer. */
    if (in->unordered && columns->list.count)
        qsort(columns->list.at, columns->list.count, sizeof(kl_column), by_name);
}

static void explain_unknown(const kl_columns *columns, const char *flag, kl_text name, kl_error *err) {
    kl_excerpt typed = kl_excerpt_of(name);
    kl_buf some = {0};
    const char *closest = NULL;
    size_t least = KL_MIN(3, name.size);
    for (size_t i = 0; i < columns->list.count; i++) {
        size_t distance = kl_edit_distance(typed.text, columns->list.at[i].name);
        if (distance < least) least = distance, closest = columns->list.at[i].name;
        if (some.size < 400)
            kl_buf_printf(&some, "%s%s", i ? ", " : "",
                          kl_excerpt_of(kl_text_of(columns->list.at[i].name)).text);
    }
    if (closest && (name.at[0] < '0' || name.at[0] > '9'))
        kl_error_set(err, KL_EINVAL, 0, "--%s: there is no column '%s'; did you mean '%s'?", flag, typed.text,
                     closest);
    else
        kl_error_set(err, KL_EINVAL, 0,
                     "--%s: there is no column '%s'; the %zu columns, numbered from 0, are %.*s%s", flag,
                     typed.text, columns->list.count, (int)some.size,
                     some.size ? (const char *)some.data : "", some.size < 400 ? "" : ", ...");
    kl_buf_free(&some);
}

/* Finds a column by name or index. Returns NULL, with the error set, if there is none. */
static kl_column *find_column(inferrer *in, const char *flag, kl_text name, kl_error *err) {
    const kl_columns *columns = in->columns;
    while (name.size && name.at[0] == ' ') name.at++, name.size--;
    int32_t place = kl_names_find_exact(&in->names, name);
    uint64_t number;
    if (place < 0 && kl_number_read_u64(name, &number) && number < columns->list.count)
        place = (int32_t)number;
    if (place < 0) place = kl_names_find(&in->names, name);
    if (place < 0) explain_unknown(columns, flag, name, err);
    return place < 0 ? NULL : &columns->list.at[place];
}

static kl_code mark_columns(inferrer *in, const char *list, bool ignore, kl_error *err) {
    for (const char *at = list; at && *at;) {
        kl_text name = kl_text_of(at);
        if (kl_names_find_exact(&in->names, name) < 0) name.size = strcspn(at, ",");
        at += name.size + (at[name.size] == ',');
        if (!name.size) continue;
        kl_column *column = find_column(in, ignore ? "ignore" : "categorical", name, err);
        if (!column) return err->code;
        if (!ignore && (column->kind == KL_COLUMN_SPARSE || column->kind == KL_COLUMN_PIXELS))
            return kl_fail(err, KL_EINVAL, 0, "--categorical: column '%s' holds %s", column->name,
                           column->kind == KL_COLUMN_SPARSE ? "sparse pairs" : "pixels");
        column->kind = ignore ? KL_COLUMN_IGNORED : KL_COLUMN_CATEGORICAL;
        in->evidence.at[column->first].named_categorical |= !ignore;
    }
    return KL_OK;
}

static kl_column *default_label(inferrer *in) {
    kl_columns *columns = in->columns;
    int32_t place = in->label;
    if (in->unlabelled) return NULL;
    if (in->label_name.size)
        place = kl_names_find_exact(&in->names,
                                    (kl_text){(const char *)in->label_name.data, in->label_name.size});
    else if (!in->encoding.columns)
        place = kl_names_find(&in->names, kl_text_of("label"));
    if (place >= 0 && columns->list.at[place].kind != KL_COLUMN_IGNORED) return &columns->list.at[place];
    for (size_t i = columns->list.count; i--;)
        if (columns->list.at[i].kind == KL_COLUMN_NUMERIC ||
            columns->list.at[i].kind == KL_COLUMN_CATEGORICAL)
            return &columns->list.at[i];
    return NULL;
}

static kl_code choose_label(inferrer *in, const char *name, kl_error *err) {
    kl_column *label = name ? find_column(in, "label", kl_text_of(name), err) : default_label(in);
    if (!label) return name ? err->code : KL_OK;
    if (name && label->kind == KL_COLUMN_IGNORED && label->name[0])
        return kl_fail(err, KL_EINVAL, 0, "--label and --ignore both name the column '%s'", label->name);
    if (name && (label->kind == KL_COLUMN_SPARSE || label->kind == KL_COLUMN_PIXELS))
        return kl_fail(err, KL_EINVAL, 0, "--label: column '%s' has many values in each record", label->name);
    in->columns->label.categorical = label->kind == KL_COLUMN_CATEGORICAL || in->label_classes;
    label->kind = KL_COLUMN_LABEL;
    return KL_OK;
}

static kl_code place_columns(inferrer *in, kl_inference *out, kl_error *err) {
    kl_columns *columns = in->columns;
    size_t listed = 0;
    for (kl_column *column = columns->list.at; column < columns->list.at + columns->list.count; column++) {
        column_evidence *e = &in->evidence.at[column->first];
        if (column->kind == KL_COLUMN_CATEGORICAL ||
            (column->kind == KL_COLUMN_LABEL && columns->label.categorical))
            remark_on(column, e, &out->remarks, &listed);
        if (column->kind == KL_COLUMN_CATEGORICAL && e->categories.count < FEW_CATEGORIES) {
            column->categories = e->categories;
            e->categories = (kl_strings){0};
        }
        if (kl_column_is_dense(column)) column->width = KL_MAX(e->width, 1);
    }
    kl_columns_place(columns);
    if (columns->dense_width <= KL_MAX_DENSE) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s has more than the limit of %d numbers in a record",
                   in->rows.pass.input->files.at[0], KL_MAX_DENSE);
}

static kl_code decide(inferrer *in, const kl_data_options *options, const char *label, kl_inference *out,
                      kl_error *err) {
    if (!in->columns->list.count)
        return kl_fail(err, KL_EDATA, 0, "the records of %s hold nothing", in->rows.pass.input->files.at[0]);
    give_kinds(in);
    kl_names_free(&in->names);
    for (size_t i = 0; i < in->columns->list.count; i++)
        if (!kl_names_add(&in->names, kl_text_of(in->columns->list.at[i].name), i))
            return kl_fail_memory(err);
    if (mark_columns(in, options->categorical, false, err) || mark_columns(in, options->ignore, true, err) ||
        choose_label(in, label, err) || place_columns(in, out, err))
        return kl_error_code(err);
    return in->scratch.failed || in->label_name.failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_infer(const kl_input *input, const kl_data_options *options, uint64_t least_rows,
                 kl_inference *out, kl_error *err) {
    *out = (kl_inference){0};
    inferrer in = {.progress.log = &options->log, .columns = &out->columns};
    in.rows.pass = (kl_pass){.input = input, .settings = input->settings, .opened = opened, .context = &in};
    kl_code rc = observe_rows(&in, least_rows, out, err);
    if (!rc) rc = decide(&in, options, input->settings.label, out, err);
    kl_row_pass_close(&in.rows);
    for (size_t i = 0; i < in.evidence.count; i++) kl_strings_free(&in.evidence.at[i].categories);
    free(in.evidence.at);
    kl_encoding_free(&in.encoding);
    kl_names_free(&in.names);
    kl_buf_free(&in.label_name);
    kl_buf_free(&in.scratch);
    return rc;
}
