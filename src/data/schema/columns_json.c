/* columns_json.c: the columns as a model file and the cache keep them. A plain column has only the fields of
 * format 1, so that a job of that format declares what it always did. */
#include <stdlib.h>

#include "data/schema/columns.h"

static const struct {
    const char *name;
    size_t offset;
} switches[] = {{"boolean", offsetof(kl_column, boolean)}, {"named", offsetof(kl_column, named)},
                {"absent", offsetof(kl_column, absent)},   {"long_ids", offsetof(kl_column, long_ids)},
                {"whole", offsetof(kl_column, whole)},     {"unique", offsetof(kl_column, unique)}};

static const char *const order_names[] = {"", "day first", "month first"};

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
    if (columns->label.rest) failed |= json_object_set_new(json, "rest", json_true());
    if (columns->label.inherited)
        failed |= json_object_update_new(
            json, json_pack("{sfsf}", "centre", columns->label.centre, "scale", columns->label.scale));
    if (!classes) return failed;
    json_t *list = json_array();
    for (size_t i = 0; i < columns->label.classes.count; i++) {
        const kl_class *class = &columns->label.classes.at[i];
        json_t *entry = json_pack("{sssI}", "text", class->text, "count", (json_int_t) class->count);
        if (!isnan(class->value)) failed |= json_object_set_new(entry, "value", json_real(class->value));
        if (class->weight != (double)class->count)
            failed |= json_object_set_new(entry, "weight", json_real(class->weight));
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

static int put_samples(json_t *json, const kl_column *c) {
    if (!c->quantiles.count && !c->smallest_keys.count) return 0;
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < c->quantiles.count; i++)
        failed |= json_array_append_new(list, json_real(c->quantiles.at[i]));
    for (size_t i = 0; i < c->smallest_keys.count; i++)
        failed |= json_array_append_new(list, json_integer(c->smallest_keys.at[i]));
    return failed | json_object_set_new(json, c->quantiles.count ? "quantiles" : "smallest_keys", list);
}

static int put_reading(json_t *json, const kl_column *c) {
    int failed = c->plain ? 0 : json_object_set_new(json, "seed", json_integer((json_int_t)c->seed));
    for (size_t i = 0; i < KL_COUNT(switches); i++)
        if (*(const bool *)((const char *)c + switches[i].offset))
            failed |= json_object_set_new(json, switches[i].name, json_true());
    if (c->separator) failed |= json_object_set_new(json, "separator", json_stringn(&c->separator, 1));
    if (*c->unit.text) failed |= json_object_set_new(json, "unit", json_string(c->unit.text));
    if (c->digits) failed |= json_object_set_new(json, "digits", json_integer(c->digits));
    if (c->order) failed |= json_object_set_new(json, "order", json_string(order_names[c->order]));
    if (c->origin != 0) failed |= json_object_set_new(json, "origin", json_real(c->origin));
    return failed;
}

json_t *kl_columns_to_json(const kl_columns *columns, bool classes) {
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < columns->list.count; i++) {
        const kl_column *c = &columns->list.at[i];
        json_t *json = json_pack("{sssssI}", "name", c->name, "kind", kl_column_kind_name(c->kind), "missing",
                                 (json_int_t)c->missing);
        if (kl_column_is_dense(c)) failed |= put_moments(json, &columns->dense[c->first], c->width);
        if (kl_column_is_field(c) || c->distinct)
            failed |= json_object_set_new(json, "distinct", json_integer((json_int_t)c->distinct));
        if (c->categories.count) failed |= put_categories(json, &c->categories);
        if (c->kind == KL_COLUMN_LABEL) failed |= put_label(json, columns, classes);
        if (c->kind == KL_COLUMN_WEIGHT)
            failed |= json_object_set_new(json, "sum", json_real(columns->weight));
        failed |= put_reading(json, c);
        failed |= put_samples(json, c);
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

static double get_number(const json_t *json, const char *name, double otherwise) {
    const json_t *value = json_object_get(json, name);
    return json_is_number(value) ? json_number_value(value) : otherwise;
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
    out->label.rest = json_is_true(json_object_get(json, "rest"));
    out->label.inherited = json_object_get(json, "centre");
    out->label.centre = get_number(json, "centre", out->label.moments.mean);
    out->label.scale = get_number(json, "scale", out->label.moments.deviation);
    const json_t *list = json_object_get(json, "classes");
    if (json_array_size(list) > KL_MAX_CLASSES ||
        !kl_list_reserve(&out->label.classes, json_array_size(list)))
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const char *text = json_string_value(json_object_get(entry, "text"));
        kl_class class = {.text = text ? strdup(text) : NULL,
                          .value = get_number(entry, "value", NAN),
                          .count = get_count(entry, "count")};
        if (!class.text) return false;
        class.weight = get_number(entry, "weight", (double)class.count);
        class.id = kl_label_id(kl_text_of(text), class.value);
        out->label.classes.at[out->label.classes.count++] = class;
    }
    return true;
}

static void get_reading(const json_t *json, kl_column *column) {
    const char *separator = json_string_value(json_object_get(json, "separator")),
               *order = json_string_value(json_object_get(json, "order"));
    column->plain = !json_object_get(json, "seed");
    column->seed = get_count(json, "seed");
    column->origin = get_number(json, "origin", 0);
    column->digits = (uint8_t)KL_MIN(get_count(json, "digits"), KL_MAX_ID_DIGITS);
    const char *unit = json_string_value(json_object_get(json, "unit"));
    if (unit && strlen(unit) < sizeof column->unit.text) memcpy(column->unit.text, unit, strlen(unit) + 1);
    if (separator) column->separator = *separator;
    for (kl_date_order o = KL_DAY_FIRST; order && o <= KL_MONTH_FIRST; o++)
        if (!strcmp(order, order_names[o])) column->order = o;
    for (size_t i = 0; i < KL_COUNT(switches); i++)
        *(bool *)((char *)column + switches[i].offset) =
            json_is_true(json_object_get(json, switches[i].name));
}

static bool get_samples(const json_t *json, kl_column *column) {
    const json_t *quantiles = json_object_get(json, "quantiles"),
                 *keys = json_object_get(json, "smallest_keys");
    bool ok = !quantiles || json_array_size(quantiles) == KL_QUANTILES;
    for (size_t i = 0; ok && i < json_array_size(quantiles); i++)
        ok = kl_list_push(&column->quantiles, (float)json_number_value(json_array_get(quantiles, i)));
    for (size_t i = 0; ok && i < json_array_size(keys); i++)
        ok = kl_list_push(&column->smallest_keys, (uint32_t)json_integer_value(json_array_get(keys, i)));
    return ok;
}

static bool get_column(const json_t *json, kl_columns *out) {
    const char *name = json_string_value(json_object_get(json, "name")),
               *kind = json_string_value(json_object_get(json, "kind"));
    kl_column column = {
        .width = 1, .missing = get_count(json, "missing"), .distinct = get_count(json, "distinct")};
    while (kind && column.kind <= KL_COLUMN_IGNORED && strcmp(kind, kl_column_kind_name(column.kind)) != 0)
        column.kind++;
    if (!name || !kind || column.kind > KL_COLUMN_IGNORED) return false;
    if (column.kind == KL_COLUMN_LABEL && (kl_columns_label(out) || !get_label(json, out))) return false;
    if (kl_column_is_dense(&column))
        column.width = (uint32_t)KL_MAX(json_array_size(json_object_get(json, "mean")), 1);
    if (column.kind == KL_COLUMN_WEIGHT) out->weight = get_number(json, "sum", 0);
    if (!(column.name = strdup(name))) return false;
    get_reading(json, &column);
    const json_t *spellings = json_object_get(json, "spellings");
    bool ok = get_samples(json, &column);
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
    out->weight = (double)out->records;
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

kl_code kl_columns_parse(const char *text, kl_columns *out, kl_error *err) {
    json_t *json = json_loads(text, 0, NULL);
    kl_code rc = kl_columns_from_json(json, out, err);
    json_decref(json);
    return rc;
}
