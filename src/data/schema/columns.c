#include "data/schema/columns.h"

#include <stdlib.h>

enum { LINE_BYTES = 600, CLASSES_LISTED = 10 };

static const char *const kind_names[] = {"numeric", "pixels", "categorical", "sparse", "label", "ignored"};

const char *kl_column_kind_name(kl_column_kind kind) { return kind_names[kind]; }

void kl_columns_free(kl_columns *columns) {
    for (size_t i = 0; i < columns->list.count; i++) {
        free(columns->list.at[i].name);
        kl_strings_free(&columns->list.at[i].categories);
    }
    for (size_t i = 0; i < columns->label.classes.count; i++) free(columns->label.classes.at[i].text);
    free(columns->list.at);
    free(columns->label.classes.at);
    free(columns->dense);
    *columns = (kl_columns){0};
}

const kl_column *kl_columns_label(const kl_columns *columns) {
    for (size_t i = columns->list.count; i--;)
        if (columns->list.at[i].kind == KL_COLUMN_LABEL) return &columns->list.at[i];
    return NULL;
}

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
    for (size_t i = 0; i < columns->list.count; i++)
        if (columns->list.at[i].kind == KL_COLUMN_SPARSE) columns->list.at[i].first = columns->fields++;
}

static const struct {
    const char *name;
    size_t offset;
} moment_fields[] = {{"mean", offsetof(kl_moments, mean)},
                     {"deviation", offsetof(kl_moments, deviation)},
                     {"min", offsetof(kl_moments, min)},
                     {"max", offsetof(kl_moments, max)}};

/* Each statistic is a number or, for a vector, an array. Returns nonzero if out of memory. */
static int put_moments(json_t *json, const kl_moments *moments, uint32_t width) {
    int failed = 0;
    for (size_t f = 0; f <= KL_COUNT(moment_fields); f++) {
        bool missing = f == KL_COUNT(moment_fields);
        if (missing && width == 1) break;
        json_t *values = json_array();
        for (const kl_moments *m = moments; m < moments + width; m++)
            failed |= json_array_append_new(
                values, missing ? json_integer((json_int_t)m->missing)
                                : json_real(*(const double *)((const char *)m + moment_fields[f].offset)));
        failed |= json_object_set(json, missing ? "missing_each" : moment_fields[f].name,
                                  width == 1 ? json_array_get(values, 0) : values);
        json_decref(values);
    }
    return failed;
}

static int put_label(json_t *json, const kl_columns *columns, bool classes) {
    int failed = json_object_set_new(json, "categorical", json_boolean(columns->label.categorical));
    if (columns->label.numeric) failed |= put_moments(json, &columns->label.moments, 1);
    if (!classes) return failed;
    json_t *list = json_array();
    for (size_t i = 0; i < columns->label.classes.count; i++) {
        const kl_class *class = &columns->label.classes.at[i];
        json_t *entry = json_pack("{sssI}", "text", class->text, "count", (json_int_t) class->count);
        if (!isnan(class->value)) failed |= json_object_set_new(entry, "value", json_real(class->value));
        failed |= json_array_append_new(list, entry);
    }
    return failed | json_object_set_new(json, "classes", list);
}

static int put_categories(json_t *json, const kl_strings *categories) {
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < categories->count; i++)
        failed |= json_array_append_new(list, json_string(categories->at[i]));
    return failed | json_object_set_new(json, "spellings", list);
}

json_t *kl_columns_to_json(const kl_columns *columns, bool classes) {
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < columns->list.count; i++) {
        const kl_column *c = &columns->list.at[i];
        json_t *json = json_pack("{sssssI}", "name", c->name, "kind", kind_names[c->kind], "missing",
                                 (json_int_t)c->missing);
        if (kl_column_is_dense(c)) failed |= put_moments(json, &columns->dense[c->first], c->width);
        if (kl_column_is_field(c))
            failed |= json_object_set_new(json, "distinct", json_integer((json_int_t)c->distinct));
        if (c->categories.count) failed |= put_categories(json, &c->categories);
        if (c->kind == KL_COLUMN_LABEL) failed |= put_label(json, columns, classes);
        failed |= json_array_append_new(list, json);
    }
    json_t *json =
        json_pack("{sIsIsfso}", "records", (json_int_t)columns->records, "entries",
                  (json_int_t)columns->entries, "entry_squares", columns->entry_squares, "columns", list);
    if (!failed) return json;
    json_decref(json);
    return NULL;
}

static uint64_t get_count(const json_t *json, const char *name) {
    return (uint64_t)json_integer_value(json_object_get(json, name));
}

static bool get_moments(const json_t *json, kl_moments *moments, uint32_t width) {
    for (uint32_t i = 0; i < width; i++) {
        for (size_t f = 0; f < KL_COUNT(moment_fields); f++) {
            const json_t *value = json_object_get(json, moment_fields[f].name);
            if (width > 1) value = json_array_get(value, i);
            if (!json_is_number(value)) return false;
            *(double *)((char *)&moments[i] + moment_fields[f].offset) = json_number_value(value);
        }
        const json_t *missing = width > 1 ? json_array_get(json_object_get(json, "missing_each"), i)
                                          : json_object_get(json, "missing");
        moments[i].missing = (uint64_t)json_integer_value(missing);
    }
    return true;
}

static bool get_label(const json_t *json, kl_columns *out) {
    out->label.categorical = json_is_true(json_object_get(json, "categorical"));
    out->label.numeric = get_moments(json, &out->label.moments, 1);
    const json_t *list = json_object_get(json, "classes");
    if (json_array_size(list) > KL_MAX_CLASSES ||
        !kl_list_reserve(&out->label.classes, json_array_size(list)))
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i), *value = json_object_get(entry, "value");
        const char *text = json_string_value(json_object_get(entry, "text"));
        kl_class class = {text ? strdup(text) : NULL, 0, value ? json_number_value(value) : NAN,
                          get_count(entry, "count")};
        if (!class.text) return false;
        class.id = kl_label_id(kl_text_of(text), class.value);
        out->label.classes.at[out->label.classes.count++] = class;
    }
    return true;
}

static bool get_column(const json_t *json, kl_columns *out) {
    const char *name = json_string_value(json_object_get(json, "name")),
               *kind = json_string_value(json_object_get(json, "kind"));
    kl_column column = {
        .width = 1, .missing = get_count(json, "missing"), .distinct = get_count(json, "distinct")};
    while (kind && column.kind < KL_COUNT(kind_names) && strcmp(kind, kind_names[column.kind]) != 0)
        column.kind++;
    if (!name || !kind || column.kind == KL_COUNT(kind_names)) return false;
    if (column.kind == KL_COLUMN_LABEL && (kl_columns_label(out) || !get_label(json, out))) return false;
    if (kl_column_is_dense(&column))
        column.width = (uint32_t)KL_MAX(json_array_size(json_object_get(json, "mean")), 1);
    if (!(column.name = strdup(name))) return false;
    const json_t *spellings = json_object_get(json, "spellings");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(spellings); i++) {
        const char *text = json_string_value(json_array_get(spellings, i));
        ok = text && kl_strings_add(&column.categories, text);
    }
    out->list.at[out->list.count++] = column;
    return ok;
}

kl_code kl_columns_from_json(const json_t *json, kl_columns *out, kl_error *err) {
    *out = (kl_columns){.records = get_count(json, "records"),
                        .entries = get_count(json, "entries"),
                        .entry_squares = json_number_value(json_object_get(json, "entry_squares"))};
    const json_t *list = json_object_get(json, "columns");
    size_t count = json_array_size(list);
    bool ok = count && count <= KL_MAX_COLUMNS && kl_list_reserve(&out->list, count);
    for (size_t i = 0; ok && i < count; i++) ok = get_column(json_array_get(list, i), out);
    kl_columns_place(out);
    ok = ok && out->dense_width <= KL_MAX_DENSE &&
         (out->dense = calloc(out->dense_width + 1, sizeof *out->dense));
    for (size_t i = 0; ok && i < count; i++) {
        const kl_column *column = &out->list.at[i];
        if (kl_column_is_dense(column))
            ok = get_moments(json_array_get(list, i), &out->dense[column->first], column->width);
    }
    return ok ? KL_OK : kl_fail(err, KL_ECORRUPT, 0, "the description of the columns is damaged");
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
    const char *open = " (";
    kl_buf_printf(out, "%s",
                  column->name[0] ? kl_excerpt_of(kl_text_of(column->name)).text
                                  : "the unnamed first column");
    if (column->width > 1 || kl_column_is_field(column)) {
        kl_buf_printf(out, " (%llu %s",
                      (unsigned long long)(kl_column_is_field(column) ? column->distinct : column->width),
                      column->kind == KL_COLUMN_SPARSE ? "indices" : "values");
        open = ", ";
    }
    if (column->missing) kl_buf_printf(out, "%s%llu missing", open, (unsigned long long)column->missing);
    if (column->missing || *open == ',') kl_buf_printf(out, ")");
}

void kl_columns_describe(const kl_columns *columns, kl_buf *out) {
    const kl_column *label = kl_columns_label(columns);
    if (label) describe_label(columns, label, out);
    for (kl_column_kind kind = 0; kind < KL_COUNT(kind_names); kind++) {
        size_t start = out->size, unlisted = 0;
        for (size_t i = 0; kind != KL_COLUMN_LABEL && i < columns->list.count; i++) {
            if (columns->list.at[i].kind != kind) continue;
            if (out->size - start > LINE_BYTES) {
                unlisted++;
                continue;
            }
            kl_buf_printf(out, "%s%s ", out->size == start ? kind_names[kind] : "",
                          out->size == start ? ":" : ",");
            describe_column(&columns->list.at[i], out);
        }
        if (unlisted) kl_buf_printf(out, ", and %zu more", unlisted);
        if (out->size > start) kl_buf_printf(out, "\n");
    }
}
