#include "data/schema/columns.h"

#include <stdlib.h>

enum { LINE_BYTES = 600, CLASSES_LISTED = 10 };

static const char *const kind_names[] = {"numeric", "pixels", "categorical", "sparse", "time",
                                         "list",    "text",   "weight",      "label",  "ignored"};

const char *kl_column_kind_name(kl_column_kind kind) { return kind_names[kind]; }

const char *kl_column_kind_shown(const kl_column *column) {
    if (column->kind == KL_COLUMN_CATEGORICAL && column->whole) return "boolean";
    return column->unique ? "id" : kind_names[column->kind];
}

void kl_column_free(kl_column *column) {
    free(column->name);
    kl_strings_free(&column->categories);
    free(column->quantiles.at);
    free(column->smallest_keys.at);
}

void kl_columns_free(kl_columns *columns) {
    for (size_t i = 0; i < columns->list.count; i++) kl_column_free(&columns->list.at[i]);
    for (size_t i = 0; i < columns->label.classes.count; i++) free(columns->label.classes.at[i].text);
    free(columns->list.at);
    free(columns->label.classes.at);
    free(columns->dense);
    *columns = (kl_columns){0};
}

static const kl_column *find_kind(const kl_columns *columns, kl_column_kind kind) {
    for (size_t i = columns->list.count; i--;)
        if (columns->list.at[i].kind == kind) return &columns->list.at[i];
    return NULL;
}

const kl_column *kl_columns_label(const kl_columns *columns) { return find_kind(columns, KL_COLUMN_LABEL); }
const kl_column *kl_columns_weight(const kl_columns *columns) { return find_kind(columns, KL_COLUMN_WEIGHT); }

void kl_columns_place(kl_columns *columns) {
    columns->dense_width = columns->fields = 0;
    for (size_t i = 0; i < columns->list.count; i++) {
        kl_column *column = &columns->list.at[i];
        column->first = kl_column_is_dense(column)              ? columns->dense_width
                        : column->kind == KL_COLUMN_CATEGORICAL ? columns->fields++
                                                                : 0;
        if (kl_column_is_dense(column))
            columns->dense_width =
                (uint32_t)KL_MIN((uint64_t)columns->dense_width + column->width, UINT32_MAX);
    }
    for (size_t i = 0; i < columns->list.count; i++) {
        kl_column *column = &columns->list.at[i];
        if (column->kind == KL_COLUMN_SPARSE || kl_column_is_set(column)) column->first = columns->fields++;
        if (column->plain) column->seed = column->first;
    }
}

static void describe_label(const kl_columns *columns, const kl_column *label, kl_buf *out) {
    size_t classes = columns->label.classes.count;
    const kl_moments *m = &columns->label.moments;
    kl_buf_printf(out, "label: %s (", kl_excerpt_of(kl_text_of(label->name)).text);
    if (columns->label.numeric && (!classes || (classes > CLASSES_LISTED && !columns->label.categorical)))
        kl_buf_printf(out, "numbers from %.6g to %.6g, mean %.6g", m->min, m->max, m->mean);
    else if (!classes)
        kl_buf_printf(out, label->missing == columns->records ? "no single values"
                                                              : "too many or too long for classes");
    else
        for (size_t i = 0; i < KL_MIN(classes, CLASSES_LISTED); i++)
            kl_buf_printf(out, "%s'%s' x %llu", i ? ", " : "",
                          kl_excerpt_of(kl_text_of(columns->label.classes.at[i].text)).text,
                          (unsigned long long)columns->label.classes.at[i].count);
    if (classes > CLASSES_LISTED && columns->label.categorical)
        kl_buf_printf(out, ", and %zu more", classes - CLASSES_LISTED);
    kl_buf_printf(out, ")\n");
}

static void describe_column(const kl_column *column, kl_buf *out) {
    static const char *const units[KL_COUNT(kind_names)] = {
        [KL_COLUMN_SPARSE] = "indices", [KL_COLUMN_LIST] = "items", [KL_COLUMN_TEXT] = "words"};
    const char *open = " (";
    kl_buf_printf(out, "%s",
                  column->name[0] ? kl_excerpt_of(kl_text_of(column->name)).text
                                  : "the unnamed first column");
    if (column->absent) {
        kl_buf_printf(out, " (only in the parent's data)");
        return;
    }
    if (column->width > 1 || kl_column_is_field(column)) {
        kl_buf_printf(out, " (%llu %s",
                      (unsigned long long)(kl_column_is_field(column) ? column->distinct : column->width),
                      units[column->kind] ? units[column->kind] : "values");
        open = ", ";
    } else if (column->order) {
        kl_buf_printf(out, " (%s first", column->order == KL_DAY_FIRST ? "day" : "month");
        open = ", ";
    }
    if (column->missing) kl_buf_printf(out, "%s%llu missing", open, (unsigned long long)column->missing);
    if (column->missing || *open == ',') kl_buf_printf(out, ")");
}

static void describe_kind(const kl_columns *columns, const char *kind, kl_buf *out) {
    size_t start = out->size, unlisted = 0;
    for (size_t i = 0; i < columns->list.count; i++) {
        if (strcmp(kl_column_kind_shown(&columns->list.at[i]), kind) != 0) continue;
        if (out->size - start > LINE_BYTES) {
            unlisted++;
            continue;
        }
        kl_buf_printf(out, "%s%s ", out->size == start ? kind : "", out->size == start ? ":" : ",");
        describe_column(&columns->list.at[i], out);
    }
    if (unlisted) kl_buf_printf(out, ", and %zu more", unlisted);
    if (out->size > start) kl_buf_printf(out, "\n");
}

void kl_columns_describe(const kl_columns *columns, kl_buf *out) {
    static const char *const kinds[] = {"numeric", "pixels", "categorical", "boolean", "id",     "sparse",
                                        "time",    "list",   "text",        "weight",  "ignored"};
    const kl_column *label = kl_columns_label(columns);
    if (label) describe_label(columns, label, out);
    for (size_t i = 0; i < KL_COUNT(kinds); i++) describe_kind(columns, kinds[i], out);
}
