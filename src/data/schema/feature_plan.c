/* feature_plan.c: chooses each column's transforms from its statistics, and says which it chose. */
#include <float.h>

#include "data/schema/features.h"
#include "data/schema/quantiles.h"

enum {
    MIDDLE = KL_QUANTILES / 2,
    /* A table with more numbers gets no keys for them, as each key costs far more time than a number. */
    MOST_CURVES = 128,
    MOST_CATEGORIES = 32, /* This is the limit for a model that has no curves. */
    FEW_VALUES = 12,      /* So few categories need no curve to tie them together. */
    TREND_REACH = 10,     /* Least squares follows a trend in time for this many times the training range. */
    SPARSE_LIMIT = 30,    /* It applies after the values are divided by their root mean square. */
    LINE_BYTES = 600,
};

typedef struct {
    kl_features *features;
    const kl_columns *columns;
    kl_feature_options options;
    bool least_squares, curves, categories;
    uint32_t last_time; /* The index of the latest time column, plus 1. */
} planner;

/* ---- Numbers ---- */

/* A column that was constant in training gets a scale of 0, whatever it holds later. The scale is also
 * capped, so that float32 rounding noise is not magnified. */
static kl_scaling scaling_of(const planner *p, const kl_column *column, const kl_moments *m) {
    kl_scaling s = {
        .centre = m->mean - column->origin, .low = -FLT_MAX, .high = FLT_MAX, .marked = m->missing};
    if (m->min != m->max && m->deviation > 0) s.scale = 1 / fmax(m->deviation, fabs(s.centre) * FLT_EPSILON);
    if (column->plain || column->kind == KL_COLUMN_PIXELS) return s;
    if (p->least_squares && column->kind == KL_COLUMN_NUMERIC) return s;
    double reach = p->least_squares ? TREND_REACH * (m->max - m->min) : 0;
    s.low = (float)fmax(m->min - column->origin - reach, -FLT_MAX);
    s.high = (float)fmin(m->max - column->origin + reach, FLT_MAX);
    return s;
}

/* Pixels share one deviation, so that a nearly constant one is not blown up. */
static void share_scale(const kl_moments *moments, kl_scaling *scalings, uint32_t width) {
    double variances = 0;
    for (uint32_t j = 0; j < width; j++) variances += moments[j].deviation * moments[j].deviation;
    for (uint32_t j = 0; j < width; j++)
        if (scalings[j].scale > 0) scalings[j].scale = sqrt(width / variances);
}

/* Says whether a few values would set the scale, and leave the others crowded together. A regression's label
 * often grows with such a number, so there it takes much more. */
static bool has_heavy_tail(const planner *p, const float *q, double deviation) {
    double above = (double)q[MIDDLE + 10] - q[MIDDLE], below = (double)q[MIDDLE] - q[MIDDLE - 10];
    double normal_deviation = (above + below) / 4;
    if (!p->options.classify)
        return deviation > 4 * normal_deviation ||
               (above > 0 && below > 0 && fmin(above, below) * 50 < deviation);
    return deviation > 1.5 * normal_deviation || fmax(above, below) > 4 * fmin(above, below);
}

/* A value's score is that of a normal distribution at its rank. Equal values share the middle of their ranks.
 */
static bool plan_ranks(const float *q, kl_transform *t) {
    for (size_t first = 0, last; first < KL_QUANTILES; first = last + 1) {
        for (last = first; last + 1 < KL_QUANTILES && q[last + 1] == q[first];) last++;
        size_t middle = first;
        while (2 * kl_quantile_share(middle) < kl_quantile_share(first) + kl_quantile_share(last)) middle++;
        if (!kl_list_push(&t->ranks, q[first]) || !kl_list_push(&t->scores, ((float)middle - MIDDLE) / 5))
            return false;
    }
    if (t->ranks.count < 3) t->ranks.count = t->scores.count = 0;
    return true;
}

/* The more records there are of the rarer classes, the more bends a curve can have. */
static size_t knot_spacing(const kl_columns *columns) {
    uint64_t largest = 0;
    for (size_t c = 0; c < columns->label.classes.count; c++)
        largest = KL_MAX(largest, columns->label.classes.at[c].count);
    uint64_t others = columns->records - largest;
    return others < 100 ? 6 : others < 500 ? 4 : others < 2000 ? 3 : others < 20000 ? 2 : 1;
}

/* The future gets the value of a time's last knot, so that must rest on many records. */
static bool plan_knots(const planner *p, const kl_column *column, kl_transform *t) {
    const float *q = column->quantiles.at;
    size_t reach = column->kind == KL_COLUMN_TIME ? 6 : 12;
    for (size_t i = MIDDLE - reach; i <= MIDDLE + reach; i += knot_spacing(p->columns))
        if ((!t->knots.count || q[i] > t->knots.at[t->knots.count - 1]) && !kl_list_push(&t->knots, q[i]))
            return false;
    if (t->knots.count < 3) t->knots.count = 0;
    return true;
}

static void plan_time(planner *p, size_t index, const kl_moments *m, kl_transform *t) {
    double days = (m->max - m->min) / KL_DAY_SECONDS;
    /* A cycle that the data goes through only once cannot be told from a trend. */
    t->hour = !p->columns->list.at[index].whole && days > 0.5;
    t->weekday = days >= 7;
    t->month = days >= 1.5 * 365;
    t->since = p->last_time;
    p->last_time = (uint32_t)index + 1;
}

static bool plan_scalar(planner *p, size_t index, kl_transform *t) {
    const kl_column *column = &p->columns->list.at[index];
    const kl_moments *m = &p->columns->dense[column->first];
    const float *q = column->quantiles.at;
    if (column->kind == KL_COLUMN_TIME) plan_time(p, index, m, t);
    t->category = p->categories && !column->named && column->distinct > 2 &&
                  2 * column->distinct <= p->columns->records - m->missing;
    if (column->quantiles.count && !p->least_squares) {
        if (has_heavy_tail(p, q, m->deviation) && !plan_ranks(q, t)) return false;
        if (p->curves && !(t->category && column->distinct <= FEW_VALUES) && !plan_knots(p, column, t))
            return false;
    }
    t->has_field = t->category || t->knots.count || t->hour || t->weekday || t->month || t->since;
    return true;
}

static bool plan_dense(planner *p, size_t index, kl_transform *t) {
    kl_features *f = p->features;
    const kl_column *column = &p->columns->list.at[index];
    const kl_moments *moments = p->columns->dense + column->first;
    t->first_number = (uint32_t)f->numbers.count;
    for (uint32_t j = 0; j < column->width; j++)
        if (!kl_list_push(&f->scalings, scaling_of(p, column, &moments[j])) ||
            !kl_list_push(&f->numbers, (uint32_t)index))
            return false;
    if (column->kind == KL_COLUMN_PIXELS) share_scale(moments, f->scalings.at + column->first, column->width);
    return !kl_column_is_scalar(column) || plan_scalar(p, index, t);
}

/* ---- All the columns ---- */

static bool plan_column(planner *p, size_t index) {
    const kl_column *column = &p->columns->list.at[index];
    if (!kl_list_push(&p->features->transforms, (kl_transform){0})) return false;
    kl_transform *t = &p->features->transforms.at[index];
    t->has_field = kl_column_is_field(column) && (!column->unique || p->options.keep_ids);
    if (column->kind == KL_COLUMN_SPARSE && !column->plain && !p->least_squares)
        t->limit = p->columns->entry_squares == (double)p->columns->entries ? 1 : SPARSE_LIMIT;
    return !kl_column_is_dense(column) || plan_dense(p, index, t);
}

/* The marks of missing numbers follow the numbers, and the fields of categories precede the others, as in
 * format 1. */
static bool place_marks_and_fields(kl_features *f, size_t first) {
    for (int categories = 1; categories >= 0; categories--) {
        for (size_t i = first; i < f->transforms.count; i++) {
            const kl_column *column = &f->columns->list.at[i];
            kl_transform *t = &f->transforms.at[i];
            if ((column->kind == KL_COLUMN_CATEGORICAL) != categories) continue;
            t->field = t->has_field ? (uint32_t)f->fields.count : 0;
            if (t->has_field && !kl_list_push(&f->fields, (uint32_t)i)) return false;
            if (!kl_column_is_dense(column)) continue;
            t->first_mark = (uint32_t)f->numbers.count;
            for (uint32_t j = 0; j < column->width; j++)
                if (f->scalings.at[column->first + j].marked && !kl_list_push(&f->numbers, (uint32_t)i))
                    return false;
        }
    }
    return true;
}

static void count_entries(kl_features *f, const kl_column *column, const kl_transform *t) {
    if (kl_column_is_field(column)) {
        f->keys += t->has_field ? (double)column->distinct : 0;
        f->entries -= !t->has_field;
        return;
    }
    f->keys += (double)(t->knots.count + (t->category ? column->distinct : 0)) + 24 * t->hour +
               7 * t->weekday + 12 * t->month;
    f->entries += (t->knots.count > 0) + t->category + t->hour + t->weekday + t->month + (t->since > 0);
}

static bool summarise(kl_features *f) {
    const kl_columns *columns = f->columns;
    if (!kl_list_reserve(&f->field_columns, columns->fields)) return false;
    f->keys = 0;
    f->entries = (double)columns->entries / (double)KL_MAX(columns->records, 1);
    f->same_entries = f->fields.count == columns->fields;
    for (size_t i = 0; i < columns->list.count; i++) {
        const kl_column *column = &columns->list.at[i];
        const kl_transform *t = &f->transforms.at[i];
        count_entries(f, column, t);
        if (!kl_column_is_field(column)) continue;
        f->field_columns.at[column->first] = (uint32_t)i;
        f->same_entries &=
            t->has_field && t->field == column->first && t->limit == 0 && !kl_column_is_set(column);
    }
    return true;
}

kl_code kl_features_extend(kl_features *f, const kl_columns *columns, const kl_feature_options *options,
                           kl_error *err) {
    size_t first = f->transforms.count, scalars = 0, inputs = 0;
    bool plain = true;
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++) {
        scalars += kl_column_is_scalar(c);
        inputs += (kl_column_is_dense(c) || kl_column_is_field(c)) && !c->unique;
        plain &= c->plain;
    }
    planner p = {.features = f, .columns = columns, .options = *options};
    p.options.keep_ids |= !inputs;
    p.least_squares = options->linear && !options->classify;
    p.curves = options->classify && !options->only_layers && scalars <= MOST_CURVES;
    p.categories = p.curves || (!p.least_squares && scalars <= MOST_CATEGORIES);
    f->columns = columns;
    f->implied = plain && !first;
    for (size_t i = first; i < columns->list.count; i++)
        if (!plan_column(&p, i)) return kl_fail_memory(err);
    return place_marks_and_fields(f, first) && summarise(f) ? KL_OK : kl_fail_memory(err);
}

/* ---- For people ---- */

typedef enum { CATEGORY, RANKS, CURVE, HOUR, WEEKDAY, MONTH, INTERVAL, LEFT_OUT, CHOICES } choice;

static bool was_chosen(const kl_column *column, const kl_transform *t, choice c) {
    const bool chosen[CHOICES] = {
        [CATEGORY] = t->category, [RANKS] = t->ranks.count,
        [CURVE] = t->knots.count, [HOUR] = t->hour,
        [WEEKDAY] = t->weekday,   [MONTH] = t->month,
        [INTERVAL] = t->since,    [LEFT_OUT] = kl_column_is_field(column) && !t->has_field};
    return chosen[c];
}

void kl_features_describe(const kl_features *f, kl_buf *out) {
    static const char *const titles[CHOICES] = {
        [CATEGORY] = "both a category and an amount (--categorical or --numeric chooses)",
        [RANKS] = "scaled by rank, for heavy tails or outliers",
        [CURVE] = "with a curve",
        [HOUR] = "with the hour",
        [WEEKDAY] = "with the weekday",
        [MONTH] = "with the month",
        [INTERVAL] = "with the time since the time column before",
        [LEFT_OUT] = "left out, as nearly every record has its own value (--categorical keeps it)"};
    for (choice c = 0; c < CHOICES; c++) {
        size_t start = out->size, unlisted = 0;
        for (size_t i = 0; i < f->transforms.count; i++) {
            const kl_column *column = &f->columns->list.at[i];
            if (!was_chosen(column, &f->transforms.at[i], c)) continue;
            if (out->size - start > LINE_BYTES)
                unlisted++;
            else
                kl_buf_printf(out, "%s%s %s", out->size == start ? titles[c] : "",
                              out->size == start ? ":" : ",", kl_excerpt_of(kl_text_of(column->name)).text);
        }
        if (unlisted) kl_buf_printf(out, ", and %zu more", unlisted);
        if (out->size > start) kl_buf_printf(out, "\n");
    }
}
