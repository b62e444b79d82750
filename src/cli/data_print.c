#include "cli/data_print.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/printable.h"
#include "cli/common.h"
#include "data/dataset/index_build.h"
#include "data/dataset/row_reader.h"
#include "data/schema/features.h"
#include "data/schema/infer.h"

enum { HEAD_INFERENCE_ROWS = 100000, VALUES_SHOWN = 8, CLASSES_SHOWN = 20 };

static size_t count_characters(const char *text) {
    size_t count = 0;
    for (; *text; text++) count += (*text & 0xc0) != 0x80;
    return count;
}

/* Prints aligned rows. If there are too few cells, memory ran out while they were added. */
static kl_code print_table(const kl_strings *cells, size_t rows, size_t columns, kl_error *err) {
    size_t *widths = calloc(columns + 1, sizeof *widths);
    if (!widths || cells->count != rows * columns) {
        free(widths);
        return kl_fail_memory(err);
    }
    for (size_t i = 0; i < cells->count; i++)
        widths[i % columns] = KL_MAX(widths[i % columns], count_characters(cells->at[i]));
    for (size_t i = 0, gap = 0; i < cells->count; i++) {
        if (*cells->at[i]) printf("%*s%s", (int)gap, "", cells->at[i]);
        gap = (*cells->at[i] ? 0 : gap) + widths[i % columns] - count_characters(cells->at[i]) + 2;
        if ((i + 1) % columns == 0) gap = 0, putchar('\n');
    }
    free(widths);
    return KL_OK;
}

static void add_count(kl_strings *cells, uint64_t count, bool shown) {
    kl_strings_add(cells, shown ? kl_number_spell((double)count).text : "");
}

/* Pools the moments of a vector's elements into one. */
static kl_moments pool(const kl_moments *moments, uint32_t width, uint64_t records) {
    kl_moments all = *moments;
    double count = 0, mean = 0, squares = 0;
    for (const kl_moments *m = moments; m < moments + width; m++) {
        double n = (double)(records - m->missing), shift = m->mean - mean;
        if (n == 0) continue;
        all.min = count > 0 ? KL_MIN(all.min, m->min) : m->min;
        all.max = count > 0 ? KL_MAX(all.max, m->max) : m->max;
        squares += n * m->deviation * m->deviation + shift * shift * count * n / (count + n);
        count += n;
        mean += shift * n / count;
    }
    return (kl_moments){mean, count > 0 ? sqrt(squares / count) : 0, all.min, all.max, 0};
}

static void add_column(kl_strings *cells, const kl_columns *columns, size_t index) {
    const kl_column *c = &columns->list.at[index];
    bool label = c->kind == KL_COLUMN_LABEL, dense = kl_column_is_dense(c);
    char text[48];
    add_count(cells, index, true);
    kl_strings_add(cells, kl_excerpt_of(kl_text_of(c->name)).text);
    snprintf(text, sizeof text, c->width > 1 ? "%s x %u" : "%s", kl_column_kind_shown(c), c->width);
    kl_strings_add(cells, text);
    add_count(cells, c->missing, c->kind != KL_COLUMN_IGNORED && !kl_column_is_set(c));
    uint64_t distinct = label ? columns->label.classes.count : c->distinct;
    add_count(cells, distinct, distinct);
    kl_moments m =
        dense ? pool(&columns->dense[c->first], c->width, columns->records) : columns->label.moments;
    const double statistics[] = {m.mean, m.deviation, m.min, m.max};
    for (size_t i = 0; i < KL_COUNT(statistics); i++) {
        snprintf(text, sizeof text, "%.7g", statistics[i]);
        if (c->kind == KL_COLUMN_TIME) /* Only the first and the last are shown. */
            snprintf(text, sizeof text, "%s", i < 2 ? "" : kl_time_spell(statistics[i]).text);
        kl_strings_add(cells, dense || (label && columns->label.numeric) ? text : "");
    }
}

/* The transforms depend a little on the model, which is not known here, so these are deepfm's. */
static kl_code print_features(const kl_columns *columns, kl_error *err) {
    kl_feature_options options = {.classify =
                                      columns->label.categorical || columns->label.classes.count == 2};
    kl_features features = {0};
    kl_buf lines = {0};
    kl_code rc = kl_features_extend(&features, columns, &options, err);
    if (!rc) kl_features_describe(&features, &lines);
    if (!rc && lines.failed) rc = kl_fail_memory(err);
    if (!rc && lines.size) printf("\n%s", (const char *)lines.data);
    kl_features_free(&features);
    kl_buf_free(&lines);
    return rc;
}

static kl_code print_columns(const kl_columns *columns, kl_error *err) {
    static const char *const heads[] = {"#",    "column",    "kind", "missing", "distinct",
                                        "mean", "deviation", "min",  "max"};
    kl_strings cells = {0};
    for (size_t i = 0; i < KL_COUNT(heads); i++) kl_strings_add(&cells, heads[i]);
    for (size_t i = 0; i < columns->list.count; i++) add_column(&cells, columns, i);
    kl_code rc = print_table(&cells, columns->list.count + 1, KL_COUNT(heads), err);
    kl_strings_free(&cells);
    if (!rc) rc = print_features(columns, err);
    if (columns->entries) printf("\nsparse entries: %llu\n", (unsigned long long)columns->entries);
    size_t classes = columns->label.classes.count;
    if (!classes || (classes > CLASSES_SHOWN && !columns->label.categorical)) return rc;
    printf("\nlabels:\n");
    for (size_t i = 0; i < KL_MIN(classes, CLASSES_SHOWN); i++)
        printf("%10llu  %s\n", (unsigned long long)columns->label.classes.at[i].count,
               kl_excerpt_of(kl_text_of(columns->label.classes.at[i].text)).text);
    if (classes > CLASSES_SHOWN) printf("  and %zu more\n", classes - CLASSES_SHOWN);
    return rc;
}

/* Takes the reference. */
static kl_code print_json(json_t *json, size_t flags, kl_error *err) {
    kl_buf text = {0};
    kl_write_printable_json(&text, json, flags);
    json_decref(json);
    bool failed = text.failed;
    if (!failed) printf("%.*s\n", (int)text.size, (const char *)text.data);
    kl_buf_free(&text);
    return failed ? kl_fail_memory(err) : KL_OK;
}

static kl_code print_stats_json(const kl_index_build *index, const kl_input *input, kl_error *err) {
    const kl_columns *columns = &index->columns;
    json_t *json = kl_columns_to_json(columns, columns->label.categorical ||
                                                   columns->label.classes.count <= CLASSES_SHOWN);
    json_t *more =
        json_pack("{sIsIss%}", "files", (json_int_t)input->files.count, "skipped", (json_int_t)index->skipped,
                  "format", (const char *)index->how.data, index->how.size);
    int failed = json_object_update(json, more);
    json_decref(more);
    if (failed) json_decref(json);
    return print_json(failed ? NULL : json, 0, err);
}

kl_code kl_show_stats(const kl_input *input, const kl_data_options *options, bool json, kl_error *err) {
    kl_index_build index;
    kl_buf files = {0};
    kl_code rc = kl_index_build_run(input, options, KL_PURPOSE_INSPECT, NULL, &index, err);
    if (!rc) kl_log_lines(&options->log, &index.remarks);
    if (!rc && !json) {
        kl_index_build_describe_files(&index, input, &files);
        if (!files.failed) kl_cli_print("%.*s", (int)files.size - 1, (const char *)files.data);
        putchar('\n');
    }
    if (!rc) rc = json ? print_stats_json(&index, input, err) : print_columns(&index.columns, err);
    kl_buf_free(&files);
    kl_index_build_free(&index);
    return rc;
}

static void write_value(kl_buf *out, const json_t *value) {
    if (json_is_string(value))
        kl_buf_printf(out, "%s", kl_excerpt_of(kl_text_of(json_string_value(value))).text);
    if (json_is_integer(value)) kl_buf_printf(out, "%lld", (long long)json_integer_value(value));
    if (json_is_real(value)) kl_buf_printf(out, "%.9g", json_real_value(value));
    if (json_is_null(value)) kl_buf_printf(out, "-");
    for (size_t i = 0; i < KL_MIN(json_array_size(value), VALUES_SHOWN); i++) {
        kl_buf_printf(out, "%s", i ? " " : "");
        write_value(out, json_array_get(value, i));
    }
    if (json_array_size(value) > VALUES_SHOWN)
        kl_buf_printf(out, " ... (%zu in all)", json_array_size(value));
}

/* Adds a row of the record's values; with no record, of the names or of the kinds. */
static void add_row(kl_strings *cells, const kl_columns *columns, const json_t *record, bool names) {
    kl_buf text = {0};
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++) {
        text.size = 0;
        kl_buf_printf(&text, "%s",
                      record  ? ""
                      : names ? kl_excerpt_of(kl_text_of(c->name)).text
                              : kl_column_kind_name(c->kind));
        write_value(&text, json_object_get(record, c->name));
        if (!text.failed) kl_strings_add(cells, (const char *)text.data);
    }
    kl_buf_free(&text);
}

static kl_code print_records(kl_row_reader *reader, uint32_t limit, bool json, kl_error *err) {
    const kl_columns *columns = reader->encoding.columns;
    kl_strings cells = {0};
    size_t rows = 0;
    kl_code rc = KL_OK;
    add_row(&cells, columns, NULL, true);
    add_row(&cells, columns, NULL, false);
    for (bool got; !rc && rows < limit && !(rc = kl_row_reader_next(reader, &got, err)) && got; rows++) {
        json_t *record = kl_row_reader_json(reader);
        if (record && !json) add_row(&cells, columns, record, false);
        if (json || !record) rc = print_json(json_incref(record), JSON_REAL_PRECISION(15), err);
        json_decref(record);
    }
    kl_error second; /* The records before a bad one are still shown, and its error is kept. */
    if (!json && rows && print_table(&cells, rows + 2, columns->list.count, rc ? &second : err))
        rc = err->code;
    kl_strings_free(&cells);
    return rc;
}

kl_code kl_show_head(const kl_input *input, const kl_data_options *options, uint32_t rows, bool json,
                     kl_error *err) {
    kl_inference inference;
    kl_row_reader reader = {0};
    kl_code rc = kl_infer(input, options, KL_MAX(rows, HEAD_INFERENCE_ROWS), &inference, err);
    if (!rc) rc = kl_row_reader_open(input, &inference.columns, options->skip_bad, &reader, err);
    if (!rc) rc = print_records(&reader, rows, json, err);
    kl_skips_describe(&reader.skips, &inference.remarks);
    if (!rc) kl_log_lines(&options->log, &reader.remarks);
    if (!rc) kl_log_lines(&options->log, &inference.remarks);
    kl_row_reader_close(&reader);
    kl_columns_free(&inference.columns);
    kl_buf_free(&inference.remarks);
    return rc;
}
