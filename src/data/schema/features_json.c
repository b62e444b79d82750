/* features_json.c: the features as a model file keeps them. */
#include <float.h>

#include "data/schema/features.h"

static const struct {
    const char *name;
    size_t offset;
} switches[] = {{"category", offsetof(kl_transform, category)},
                {"hour", offsetof(kl_transform, hour)},
                {"weekday", offsetof(kl_transform, weekday)},
                {"month", offsetof(kl_transform, month)}},
  point_lists[] = {{"ranks", offsetof(kl_transform, ranks)},
                   {"scores", offsetof(kl_transform, scores)},
                   {"knots", offsetof(kl_transform, knots)}};

/* These return nonzero if out of memory. */

static int put_points(json_t *json, const char *name, const kl_points *points) {
    if (!points->count) return 0;
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < points->count; i++)
        failed |= json_array_append_new(list, json_real(points->at[i]));
    return failed | json_object_set_new(json, name, list);
}

static int put_transform(json_t *json, const kl_column *column, const kl_transform *t) {
    int failed = json_object_set_new(json, "name", json_string(column->name));
    if (t->has_field) failed |= json_object_set_new(json, "field", json_integer(t->field));
    if (t->since) failed |= json_object_set_new(json, "since", json_integer(t->since - 1));
    if (t->limit > 0) failed |= json_object_set_new(json, "limit", json_real(t->limit));
    for (size_t i = 0; i < KL_COUNT(switches); i++)
        if (*(const bool *)((const char *)t + switches[i].offset))
            failed |= json_object_set_new(json, switches[i].name, json_true());
    for (size_t i = 0; i < KL_COUNT(point_lists); i++)
        failed |= put_points(json, point_lists[i].name,
                             (const kl_points *)((const char *)t + point_lists[i].offset));
    return failed;
}

static int put_scalings(json_t *json, const kl_transform *t, const kl_scaling *scalings, uint32_t width) {
    json_t *list = json_array();
    int failed = 0;
    for (const kl_scaling *s = scalings; s < scalings + width; s++)
        failed |= json_array_append_new(list, s->low == -FLT_MAX && s->high == FLT_MAX
                                                  ? json_pack("[bff]", s->marked, s->centre, s->scale)
                                                  : json_pack("[bffff]", s->marked, s->centre, s->scale,
                                                              (double)s->low, (double)s->high));
    return failed |
           json_object_update_new(json, json_pack("{sIsIso}", "number", (json_int_t)t->first_number, "mark",
                                                  (json_int_t)t->first_mark, "scalings", list));
}

json_t *kl_features_to_json(const kl_features *f) {
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < f->transforms.count; i++) {
        const kl_column *column = &f->columns->list.at[i];
        const kl_transform *t = &f->transforms.at[i];
        json_t *json = json_object();
        failed |= put_transform(json, column, t);
        if (kl_column_is_dense(column))
            failed |= put_scalings(json, t, f->scalings.at + column->first, column->width);
        failed |= json_array_append_new(list, json);
    }
    if (!failed) return list;
    json_decref(list);
    return NULL;
}

static uint32_t get_place(const json_t *json, const char *name) {
    return (uint32_t)json_integer_value(json_object_get(json, name));
}

static bool get_points(const json_t *list, kl_points *points) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        float point = (float)json_number_value(json_array_get(list, i));
        if ((i && !(point > points->at[i - 1])) || !kl_list_push(points, point)) return false;
    }
    return points->count != 1;
}

static bool get_transform(const json_t *json, const kl_columns *columns, kl_transform *t) {
    *t = (kl_transform){.first_number = get_place(json, "number"),
                        .first_mark = get_place(json, "mark"),
                        .has_field = json_object_get(json, "field"),
                        .field = get_place(json, "field"),
                        .since = json_object_get(json, "since") ? get_place(json, "since") + 1 : 0,
                        .limit = (float)json_number_value(json_object_get(json, "limit"))};
    for (size_t i = 0; i < KL_COUNT(switches); i++)
        *(bool *)((char *)t + switches[i].offset) = json_is_true(json_object_get(json, switches[i].name));
    for (size_t i = 0; i < KL_COUNT(point_lists); i++)
        if (!get_points(json_object_get(json, point_lists[i].name),
                        (kl_points *)((char *)t + point_lists[i].offset)))
            return false;
    return t->ranks.count == t->scores.count && t->since <= columns->list.count &&
           (!t->since || columns->list.at[t->since - 1].kind == KL_COLUMN_TIME);
}

static bool get_scalings(const json_t *list, const kl_column *column, kl_features *f) {
    for (size_t j = 0; j < column->width; j++) {
        const json_t *json = json_array_get(list, j);
        bool clamped = json_array_size(json) == 5;
        kl_scaling s = {.marked = json_is_true(json_array_get(json, 0)),
                        .centre = json_number_value(json_array_get(json, 1)),
                        .scale = json_number_value(json_array_get(json, 2)),
                        .low = clamped ? (float)json_number_value(json_array_get(json, 3)) : -FLT_MAX,
                        .high = clamped ? (float)json_number_value(json_array_get(json, 4)) : FLT_MAX};
        if ((!clamped && json_array_size(json) != 3) || !kl_list_push(&f->scalings, s)) return false;
        for (int n = 0; n <= s.marked; n++)
            if (!kl_list_push(&f->numbers, UINT32_MAX)) return false;
    }
    return true;
}

/* Gives a column its places among the numbers or the fields, and checks that no other column has them. */
static bool take_places(uint32_t *owners, size_t total, size_t first, size_t count, size_t column) {
    for (size_t i = first; i < first + count; i++) {
        if (i >= total || owners[i] != UINT32_MAX) return false;
        owners[i] = (uint32_t)column;
    }
    return true;
}

static bool place(kl_features *f, size_t index) {
    const kl_column *column = &f->columns->list.at[index];
    const kl_transform *t = &f->transforms.at[index];
    size_t width = kl_column_is_dense(column) ? column->width : 0, marks = 0;
    for (size_t j = 0; j < width; j++) marks += f->scalings.at[column->first + j].marked;
    return (!t->ranks.count || width == 1) &&
           take_places(f->numbers.at, f->numbers.count, t->first_number, width, index) &&
           take_places(f->numbers.at, f->numbers.count, t->first_mark, marks, index) &&
           take_places(f->fields.at, f->fields.count, t->field, t->has_field, index);
}

static bool get_features(const json_t *list, kl_features *f) {
    const kl_columns *columns = f->columns;
    bool ok = json_array_size(list) == columns->list.count;
    for (size_t i = 0; ok && i < columns->list.count; i++) {
        const json_t *json = json_array_get(list, i);
        const kl_column *column = &columns->list.at[i];
        ok = kl_list_push(&f->transforms, (kl_transform){0}) &&
             get_transform(json, columns, &f->transforms.at[i]) &&
             (!f->transforms.at[i].has_field || kl_list_push(&f->fields, UINT32_MAX)) &&
             (!kl_column_is_dense(column) || get_scalings(json_object_get(json, "scalings"), column, f));
    }
    for (size_t i = 0; ok && i < columns->list.count; i++) ok = place(f, i);
    return ok;
}

kl_code kl_features_from_json(const json_t *json, const kl_columns *columns, kl_features *out,
                              kl_error *err) {
    *out = (kl_features){.columns = columns};
    if (json && !get_features(json, out))
        return kl_fail(err, KL_ECORRUPT, 0, "the description of the features is damaged");
    if (kl_features_extend(out, columns, &(kl_feature_options){0}, err)) return err->code;
    return json || out->implied ? KL_OK
                                : kl_fail(err, KL_ECORRUPT, 0, "the description of the features is missing");
}
