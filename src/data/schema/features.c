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
static inline size_t locate(const kl_points *points, float value, float *along) {
    size_t piece = 0;
    for (size_t left = points->count - 1; left > 1; left -= left / 2)
        piece += points->at[piece + left / 2] <= value ? left / 2 : 0;
    /* Clamping the value takes no branch, while clamping the quotient would wait for it and then branch. */
    float low = points->at[piece], high = points->at[piece + 1], below = KL_MIN(value, high);
    *along = (float)((KL_MAX(low, below) - (double)low) / ((double)high - low));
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

/* The arrays have room. It is a local copy, which the compiler can keep in registers. */
typedef struct {
    uint64_t *keys;
    float *values;
    uint32_t *fields;
    size_t count;
} entry_writer;

/* The data decides what is wanted, so a branch would often be mispredicted. */
static inline void add_entry_if(entry_writer *out, bool wanted, uint32_t field, uint64_t key, float value) {
    out->keys[out->count] = key;
    out->values[out->count] = value;
    out->fields[out->count] = field;
    out->count += wanted;
}

static inline void add_entry(entry_writer *out, uint32_t field, uint64_t key, float value) {
    add_entry_if(out, true, field, key, value);
}

static inline uint64_t key_of(const kl_column *column, key_kind kind, int64_t which) {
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

static void add_time(const kl_features *f, entry_writer *out, const kl_column *column, const kl_transform *t,
                     const float *dense) {
    double seconds = dense[column->first] + column->origin;
    int64_t days = round_down(seconds / KL_DAY_SECONDS), hours = round_down(seconds / KL_HOUR_SECONDS);
    if (t->hour) add_entry(out, t->field, key_of(column, HOUR, modulo(hours, 24)), 1);
    if (t->weekday) add_entry(out, t->field, key_of(column, WEEKDAY, modulo(days, 7)), 1);
    if (t->month) add_entry(out, t->field, key_of(column, MONTH, month_of(days)), 1);
    if (!t->since) return;
    const kl_column *earlier = &f->columns->list.at[t->since - 1];
    double interval = seconds - (dense[earlier->first] + earlier->origin);
    if (isnan(interval)) return;
    int64_t doublings = 63 - __builtin_clzll((uint64_t)round_down(fabs(interval)) + 1);
    add_entry(out, t->field, key_of(column, INTERVAL, interval < 0 ? -doublings : doublings), 1);
}

/* One record's value in a dense column that has a field, and its place among the knots if there are any. */
typedef struct {
    const kl_column *column;
    const kl_transform *transform;
    uint32_t piece;
    float along;
} located_number;

static void add_number(const kl_features *f, entry_writer *out, const located_number *n, const float *dense) {
    const kl_column *column = n->column;
    const kl_transform *t = n->transform;
    float value = dense[column->first];
    if (isnan(value)) return;
    if (t->category)
        add_entry(out, t->field, key_of(column, WHOLE_NUMBER, round_down(value + column->origin)), 1);
    if (column->kind == KL_COLUMN_TIME) add_time(f, out, column, t, dense);
    if (!t->knots.count) return;
    float along = t->category ? (float)(n->along >= 0.5F) : n->along;
    add_entry_if(out, along < 1, t->field, key_of(column, KNOT, n->piece), 1 - along);
    add_entry_if(out, along > 0, t->field, key_of(column, KNOT, (int64_t)n->piece + 1), along);
}

/* Each step of a search waits for the last, so several columns are searched before any result is used. */
static void add_numbers(const kl_features *f, entry_writer *out, const float *dense) {
    located_number numbers[32];
    for (size_t field = 0; field < f->fields.count;) {
        size_t count = 0;
        for (; field < f->fields.count && count < KL_COUNT(numbers); field++) {
            const kl_column *column = &f->columns->list.at[f->fields.at[field]];
            if (!kl_column_is_dense(column)) continue;
            const kl_transform *t = &f->transforms.at[f->fields.at[field]];
            located_number *n = &numbers[count++];
            *n = (located_number){.column = column, .transform = t};
            if (t->knots.count) n->piece = (uint32_t)locate(&t->knots, dense[column->first], &n->along);
        }
        for (size_t i = 0; i < count; i++) add_number(f, out, &numbers[i], dense);
    }
}

static void add_fields(const kl_features *f, entry_writer *out, const kl_batch *batch, size_t first,
                       size_t end) {
    for (size_t next; first < end; first = next) {
        for (next = first + 1; next < end && batch->fields[next] == batch->fields[first];) next++;
        uint32_t index = f->field_columns.at[batch->fields[first]];
        const kl_transform *t = &f->transforms.at[index];
        bool shrinks = next - first > FULL_ITEMS && kl_column_is_set(&f->columns->list.at[index]);
        float factor = shrinks ? sqrtf((float)FULL_ITEMS / (float)(next - first)) : 1;
        for (size_t e = first; t->has_field && e < next; e++) {
            float value = batch->values[e] * factor;
            add_entry(out, t->field, batch->keys[e],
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
    entry_writer out = {f->batch.keys.at, f->batch.values.at, f->batch.fields.at, 0};
    f->batch.starts.at[0] = 0;
    for (size_t r = 0; r < batch->count; r++) {
        add_fields(f, &out, batch, batch->starts[r], batch->starts[r + 1]);
        if (batch->dense_width) add_numbers(f, &out, batch->dense + r * batch->dense_width);
        f->batch.starts.at[r + 1] = (uint32_t)out.count;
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
