#include "data/schema/features.h"

#include <assert.h>
#include <stdlib.h>

/* The values of a longer list or text shrink, so that it weighs as much as one of this many items. */
enum { FULL_ITEMS = 8 };

/* Stored models depend on these numbers, which keep a column's keys apart. */
typedef enum { KNOT = 1, WHOLE_NUMBER, HOUR, WEEKDAY, MONTH, INTERVAL } key_kind;

/* ---- Numbers ---- */

/* Returns the piece that a value is on, and sets how far along it the value is, from 0 to 1. There are two
 * points or more. */
static size_t locate(const kl_points *points, float value, float *along) {
    size_t piece = 0;
    for (size_t left = points->count - 1; left > 1; left -= left / 2)
        piece += points->at[piece + left / 2] <= value ? left / 2 : 0;
    double low = points->at[piece], share = (value - low) / (points->at[piece + 1] - low);
    *along = (float)KL_MAX(0, KL_MIN(share, 1));
    return piece;
}

static float score_of(const kl_transform *t, float value) {
    if (isnan(value)) return 0;
    float along;
    const float *scores = t->scores.at + locate(&t->ranks, value, &along);
    return scores[0] + along * (scores[1] - scores[0]);
}

static void standardise(float *restrict out, const float *restrict in, const kl_scaling *scalings,
                        size_t width) {
    for (size_t j = 0; j < width; j++) {
        const kl_scaling *s = &scalings[j];
        float value = in[j] < s->low ? s->low : in[j] > s->high ? s->high : in[j];
        float number = (float)((value - s->centre) * s->scale);
        out[j] = isnan(number) ? 0 : number;
    }
}

static void fill_column(const kl_features *f, size_t index, const kl_batch *batch, float *numbers) {
    const kl_column *column = &f->columns->list.at[index];
    const kl_transform *t = &f->transforms.at[index];
    const kl_scaling *scalings = f->scalings.at + column->first;
    bool marked = false;
    for (uint32_t j = 0; j < column->width; j++) marked |= scalings[j].marked;
    for (size_t r = 0; r < batch->count; r++) {
        const float *in = batch->dense + r * batch->dense_width + column->first;
        float *out = numbers + r * f->numbers.count, *mark = out + t->first_mark;
        if (t->ranks.count)
            out[t->first_number] = score_of(t, *in);
        else
            standardise(out + t->first_number, in, scalings, column->width);
        for (uint32_t j = 0; marked && j < column->width; j++)
            if (scalings[j].marked) *mark++ = isnan(in[j]) ? 1 : 0;
    }
}

void kl_features_numbers(const kl_features *f, const kl_batch *batch, float *numbers) {
    assert(batch->dense_width == f->scalings.count);
    for (size_t i = 0; i < f->transforms.count; i++)
        if (kl_column_is_dense(&f->columns->list.at[i])) fill_column(f, i, batch, numbers);
}

/* ---- Entries ---- */

enum {
    MOST_ENTRIES = 7
}; /* A number makes no more than two for its curve, and one for each other key_kind. */

/* The arrays have room. */
static void add_entry(kl_features *f, uint32_t field, uint64_t key, float value) {
    size_t at = f->batch.keys.count++;
    f->batch.keys.at[at] = key;
    f->batch.values.at[at] = value;
    f->batch.fields.at[at] = field;
}

static uint64_t key_of(const kl_column *column, key_kind kind, int64_t which) {
    return kl_mix(kl_mix(column->seed << 8 | kind) + (uint64_t)which * KL_GOLDEN);
}

static int64_t round_down(double value) { return (int64_t)floor(KL_MAX(-0x1p62, KL_MIN(value, 0x1p62))); }
static int64_t modulo(int64_t value, int64_t period) { return (value % period + period) % period; }

/* A day's place in the 400 years of the calendar gives its month. The years here begin in March. */
static int64_t month_of(int64_t days) {
    int64_t day = modulo(days + 719468, 146097);
    int64_t year = (day - day / 1460 + day / 36524 - day / 146096) / 365;
    return (5 * (day - 365 * year - year / 4 + year / 100) + 2) / 153;
}

static void add_time(kl_features *f, const kl_column *column, const kl_transform *t, const float *dense) {
    double seconds = dense[column->first] + column->origin;
    int64_t days = round_down(seconds / KL_DAY_SECONDS), hours = round_down(seconds / KL_HOUR_SECONDS);
    if (t->hour) add_entry(f, t->field, key_of(column, HOUR, modulo(hours, 24)), 1);
    if (t->weekday) add_entry(f, t->field, key_of(column, WEEKDAY, modulo(days, 7)), 1);
    if (t->month) add_entry(f, t->field, key_of(column, MONTH, month_of(days)), 1);
    if (!t->since) return;
    const kl_column *earlier = &f->columns->list.at[t->since - 1];
    double interval = seconds - (dense[earlier->first] + earlier->origin);
    if (isnan(interval)) return;
    int64_t doublings = 63 - __builtin_clzll((uint64_t)round_down(fabs(interval)) + 1);
    add_entry(f, t->field, key_of(column, INTERVAL, interval < 0 ? -doublings : doublings), 1);
}

static void add_number(kl_features *f, const kl_column *column, const kl_transform *t, const float *dense) {
    float value = dense[column->first], along;
    if (isnan(value)) return;
    if (t->category)
        add_entry(f, t->field, key_of(column, WHOLE_NUMBER, round_down(value + column->origin)), 1);
    if (column->kind == KL_COLUMN_TIME) add_time(f, column, t, dense);
    if (!t->knots.count) return;
    int64_t piece = (int64_t)locate(&t->knots, value, &along);
    if (t->category) along = along < 0.5F ? 0 : 1;
    if (along < 1) add_entry(f, t->field, key_of(column, KNOT, piece), 1 - along);
    if (along > 0) add_entry(f, t->field, key_of(column, KNOT, piece + 1), along);
}

static void add_fields(kl_features *f, const kl_batch *batch, size_t first, size_t end) {
    for (size_t next; first < end; first = next) {
        for (next = first + 1; next < end && batch->fields[next] == batch->fields[first];) next++;
        uint32_t index = f->field_columns.at[batch->fields[first]];
        const kl_transform *t = &f->transforms.at[index];
        bool shrinks = next - first > FULL_ITEMS && kl_column_is_set(&f->columns->list.at[index]);
        float factor = shrinks ? sqrtf((float)FULL_ITEMS / (float)(next - first)) : 1;
        for (size_t e = first; t->has_field && e < next; e++) {
            float value = batch->values[e] * factor;
            add_entry(f, t->field, batch->keys[e],
                      t->limit > 0 ? KL_MAX(-t->limit, KL_MIN(value, t->limit)) : value);
        }
    }
}

kl_code kl_features_entries(kl_features *f, kl_batch *batch, kl_error *err) {
    if (f->same_entries) return KL_OK;
    size_t most = batch->starts[batch->count] + (size_t)batch->count * f->fields.count * MOST_ENTRIES + 1;
    if (most > UINT32_MAX)
        return kl_fail(err, KL_EINVAL, 0, "a batch has too many sparse entries: use a smaller one");
    if (!kl_list_reserve(&f->batch.starts, (size_t)batch->count + 1) ||
        !kl_list_reserve(&f->batch.keys, most) || !kl_list_reserve(&f->batch.values, most) ||
        !kl_list_reserve(&f->batch.fields, most))
        return kl_fail_memory(err);
    f->batch.keys.count = f->batch.starts.at[0] = 0;
    for (size_t r = 0; r < batch->count; r++) {
        add_fields(f, batch, batch->starts[r], batch->starts[r + 1]);
        for (size_t field = 0; field < f->fields.count; field++) {
            const kl_column *column = &f->columns->list.at[f->fields.at[field]];
            if (kl_column_is_dense(column))
                add_number(f, column, &f->transforms.at[f->fields.at[field]],
                           batch->dense + r * batch->dense_width);
        }
        f->batch.starts.at[r + 1] = (uint32_t)f->batch.keys.count;
    }
    batch->starts = f->batch.starts.at;
    batch->keys = f->batch.keys.at;
    batch->values = f->batch.values.at;
    batch->fields = f->batch.fields.at;
    return KL_OK;
}

void kl_features_free(kl_features *f) {
    for (size_t n = 0; n < f->transforms.count; n++) {
        kl_transform *t = &f->transforms.at[n];
        free(t->ranks.at);
        free(t->scores.at);
        free(t->knots.at);
    }
    void *arrays[] = {f->transforms.at,   f->scalings.at,      f->numbers.at,
                      f->fields.at,       f->field_columns.at, f->batch.starts.at,
                      f->batch.fields.at, f->batch.keys.at,    f->batch.values.at};
    for (size_t i = 0; i < KL_COUNT(arrays); i++) free(arrays[i]);
    *f = (kl_features){0};
}
