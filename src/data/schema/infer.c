#include "data/schema/infer.h"

#include <stdlib.h>

#include "base/flags.h"
#include "data/schema/evidence.h"
#include "data/schema/parent_columns.h"
#include "data/schema/record_encoding.h"

enum { SAMPLE_ROWS = 10000, SAMPLE_CELLS = 1 << 20, LEAST_ROWS = 2000 };

typedef struct {
    kl_row_pass rows;
    kl_read_progress progress;
    kl_columns *columns;
    kl_columns parent; /* It is empty if there is none. */
    KL_LIST(kl_evidence) evidence;
    kl_encoding encoding; /* If the first file names its columns, this matches later files to them. */
    kl_names names;       /* Otherwise this has the names that records have used. */
    bool plain;           /* All the columns are plain, as columns.h describes. */
    bool started, unordered, unlabelled, label_classes, weighted;
    int32_t label;
    size_t added;       /* The last so many columns are not the first file's own. */
    const char *ignore; /* As in the options. */
    kl_buf label_name, scratch;
} inferrer;

static bool add_column(inferrer *in, kl_text name) {
    char *copy = strdup(kl_text_normalise(name, &in->scratch).at);
    if (copy && kl_list_push(&in->evidence, (kl_evidence){0}) &&
        kl_list_push(&in->columns->list, (kl_column){.name = copy, .width = 1, .plain = in->plain}))
        return true;
    free(copy);
    return false;
}

static kl_code start(inferrer *in, const kl_source *source, kl_error *err) {
    in->started = true;
    in->label = source->label;
    in->added = source->names.count ? source->added.count : 0;
    in->weighted = source->weighted;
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
    /* Categories are noted only in the rows that every run examines, because a model's bytes depend on them.
     */
    bool early = in->progress.records <= LEAST_ROWS;
    if (add_names(in, source, row, err)) return kl_error_code(err);
    for (size_t i = 0, count; i < row->cells.count; i += count) {
        const kl_cell *cells = &row->cells.at[i];
        int32_t place = source->binding ? source->binding[cells->column]
                                        : kl_names_find(&in->names, row->names.at[cells->column]);
        count = kl_row_run(row, i);
        if (place >= 0)
            kl_evidence_add(&in->evidence.at[place], cells, count, source->mark, early, &in->scratch);
    }
    return KL_OK;
}

/* Takes the next name from a flag's list. A name may itself have commas, if it is the last. */
static kl_text next_name(const inferrer *in, const char **list) {
    kl_text name = kl_text_of(*list);
    if (kl_names_find_exact(&in->names, name) < 0) name.size = strcspn(*list, ",");
    *list += name.size + ((*list)[name.size] == ',');
    while (name.size && name.at[0] == ' ') name.at++, name.size--;
    return name;
}

/* Finds a column by name or index, or returns -1. */
static int32_t place_of(const inferrer *in, kl_text name) {
    int32_t place = kl_names_find_exact(&in->names, name);
    uint64_t number;
    if (place < 0 && kl_number_read_u64(name, &number) && number < in->columns->list.count)
        place = (int32_t)number;
    return place < 0 ? kl_names_find(&in->names, name) : place;
}

static bool is_ignored(const inferrer *in, size_t column) {
    for (const char *list = in->ignore; list && *list;)
        if (place_of(in, next_name(in, &list)) == (int32_t)column) return true;
    return false;
}

static bool shows_every_column(const inferrer *in) {
    for (size_t i = 0; i < in->evidence.count; i++)
        if (kl_evidence_is_lacking(&in->evidence.at[i], in->plain) && !is_ignored(in, i)) return false;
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
        /* Formats differ in how many cells they make of lists and gaps, and must be sampled alike. */
        cells += in->plain ? row->cells.count : KL_MAX(in->evidence.count, row->cells.count / 16);
        if (observe_row(in, err)) return kl_error_code(err);
    }
    if (good) return KL_OK;
    return first_bad.code ? (*err = first_bad).code : kl_input_fail_empty(in->rows.pass.input, err);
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
        column->kind =
            row_numbers ? KL_COLUMN_IGNORED : kl_evidence_basic_kind(&in->evidence.at[i], in->plain);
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
    int32_t place = place_of(in, name);
    if (place < 0) explain_unknown(columns, flag, name, err);
    return place < 0 ? NULL : &columns->list.at[place];
}

static kl_code mark_column(inferrer *in, kl_column *column, const char *flag, kl_column_kind kind,
                           kl_error *err) {
    if (kind != KL_COLUMN_IGNORED && (column->kind == KL_COLUMN_SPARSE || column->kind == KL_COLUMN_PIXELS))
        return kl_fail(err, KL_EINVAL, 0, "--%s: column '%s' holds %s", flag, column->name,
                       column->kind == KL_COLUMN_SPARSE ? "sparse pairs" : "pixels");
    if (kind != KL_COLUMN_IGNORED && column->named && column->kind != kind)
        return kl_fail(err, KL_EINVAL, 0, "--%s and --%s both name the column '%s'",
                       kl_column_kind_name(column->kind), flag, column->name);
    if (kind == KL_COLUMN_IGNORED && column->named && column->kind == KL_COLUMN_WEIGHT)
        return kl_fail(err, KL_EINVAL, 0, "--weight and --ignore both name the column '%s'", column->name);
    if (kind == KL_COLUMN_WEIGHT && kl_columns_weight(in->columns))
        return kl_fail(err, KL_EINVAL, 0, "--weight names more than one column");
    column->kind = kind;
    column->named = true;
    in->evidence.at[column->first].named_categorical |= kind == KL_COLUMN_CATEGORICAL;
    return KL_OK;
}

static kl_code mark_columns(inferrer *in, const char *list, kl_column_kind kind, kl_error *err) {
    const char *flag = kind == KL_COLUMN_IGNORED ? "ignore" : kl_column_kind_name(kind);
    while (list && *list) {
        kl_text name = next_name(in, &list);
        if (!name.size) continue;
        kl_column *column = find_column(in, flag, name, err);
        if (!column || mark_column(in, column, flag, kind, err)) return err->code;
    }
    return KL_OK;
}

static kl_code obey_flags(inferrer *in, const kl_data_options *options, kl_error *err) {
    const char *const lists[] = {
        [KL_COLUMN_NUMERIC] = options->numeric, [KL_COLUMN_CATEGORICAL] = options->categorical,
        [KL_COLUMN_TIME] = options->time,       [KL_COLUMN_LIST] = options->list,
        [KL_COLUMN_TEXT] = options->text,       [KL_COLUMN_WEIGHT] = options->weight,
        [KL_COLUMN_IGNORED] = options->ignore};
    int32_t weight = in->weighted ? kl_names_find_exact(&in->names, kl_text_of(KL_WEIGHT_COLUMN)) : -1;
    if (weight >= 0 && !options->weight) in->columns->list.at[weight].kind = KL_COLUMN_WEIGHT;
    for (kl_column_kind kind = 0; kind < KL_COUNT(lists); kind++)
        if (mark_columns(in, lists[kind], kind, err)) return err->code;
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
    kl_column_kind usual = place < 0 ? KL_COLUMN_IGNORED : columns->list.at[place].kind;
    if (usual != KL_COLUMN_IGNORED && usual != KL_COLUMN_WEIGHT) return &columns->list.at[place];
    for (size_t i = columns->list.count - in->added; i--;)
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
    if (label->named && label->kind >= KL_COLUMN_TIME && label->kind <= KL_COLUMN_WEIGHT)
        return kl_fail(err, KL_EINVAL, 0, "--%s names the label, '%s'; name another with --label",
                       kl_column_kind_name(label->kind), label->name);
    in->columns->label.categorical = label->kind == KL_COLUMN_CATEGORICAL || in->label_classes;
    label->kind = KL_COLUMN_LABEL;
    return KL_OK;
}

/* The seed comes from the name as loosely as files' headers are matched, unless that would give two columns
 * the same. It is short enough for any reader of JSON. */
static uint64_t seed_of(const inferrer *in, size_t index) {
    kl_text name = kl_text_of(in->columns->list.at[index].name);
    uint64_t loose = kl_text_loose_hash(name);
    bool first = kl_id_map_find(&in->names.loose, loose) == (int32_t)index;
    return (first ? loose : kl_hash(name.at, name.size, 0)) >> 12;
}

static void settle_columns(inferrer *in, kl_buf *remarks) {
    kl_columns *columns = in->columns;
    for (size_t i = 0, listed = 0; i < columns->list.count; i++) {
        kl_column *column = &columns->list.at[i];
        kl_evidence *e = &in->evidence.at[column->first];
        if (!in->plain && !column->named) column->kind = kl_evidence_kind(e, column);
        if (!in->plain) column->seed = seed_of(in, i);
        bool categories = column->kind == KL_COLUMN_CATEGORICAL ||
                          (column->kind == KL_COLUMN_LABEL && columns->label.categorical);
        kl_evidence_remark(e, column, categories, remarks, &listed);
        kl_evidence_apply(e, column);
    }
}

static kl_code place_columns(inferrer *in, kl_error *err) {
    kl_columns *columns = in->columns;
    for (kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++)
        if (c->kind == KL_COLUMN_LABEL || c->kind == KL_COLUMN_IGNORED || kl_column_is_set(c))
            c->named = false;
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
    if (obey_flags(in, options, err)) return kl_error_code(err);
    const kl_column *inherited = kl_columns_label(&in->parent);
    if (!label && inherited && kl_names_find(&in->names, kl_text_of(inherited->name)) >= 0)
        label = inherited->name;
    if (choose_label(in, label, err)) return kl_error_code(err);
    settle_columns(in, &out->remarks);
    if (in->parent.list.count && kl_columns_inherit(in->columns, &in->parent, label, err))
        return kl_error_code(err);
    if (place_columns(in, err)) return kl_error_code(err);
    return in->scratch.failed || in->label_name.failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_infer(const kl_input *input, const kl_data_options *options, uint64_t least_rows,
                 kl_inference *out, kl_error *err) {
    *out = (kl_inference){0};
    inferrer in = {.progress.log = &options->log,
                   .columns = &out->columns,
                   .plain = !options->find_kinds,
                   .ignore = options->ignore};
    in.rows.pass = (kl_pass){.input = input, .settings = input->settings, .opened = opened, .context = &in};
    kl_code rc = options->parent_columns ? kl_columns_parse(options->parent_columns, &in.parent, err) : KL_OK;
    if (!rc) rc = observe_rows(&in, least_rows, out, err);
    if (!rc) rc = decide(&in, options, input->settings.label, out, err);
    kl_row_pass_close(&in.rows);
    for (size_t i = 0; i < in.evidence.count; i++) kl_evidence_free(&in.evidence.at[i]);
    free(in.evidence.at);
    kl_encoding_free(&in.encoding);
    kl_names_free(&in.names);
    kl_columns_free(&in.parent);
    kl_buf_free(&in.label_name);
    kl_buf_free(&in.scratch);
    return rc;
}
