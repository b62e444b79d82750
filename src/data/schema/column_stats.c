#include "data/schema/column_stats.h"

#include <math.h>
#include <stdlib.h>

#include "data/schema/quantiles.h"

enum {
    EXACT_KEYS = 4096,
    MOST_AMOUNTS = 4096, /* A numeric label with more distinct values is not tracked as classes. */
    LONGEST_CLASS = 1024,
    PENDING_RECORDS = 2048,
    PENDING_KEYS = 1 << 16,
    MOST_COUNTED = 128,   /* With more columns of numbers, their distinct values are not counted. */
    FEWEST_FOR_IDS = 100, /* Fewer records may all differ by chance. */
};

/* The sums are of differences from the first value, so that a large mean does not cancel a small
 * deviation. */
typedef struct {
    double origin, sum, squares, min, max;
    uint64_t count;
} sums;

/* Estimates the number of distinct keys by adaptive sampling. It keeps the keys whose hash starts with
 * `zeros` zero bits, and requires one more bit whenever it holds too many. */
typedef struct {
    kl_id_map kept;
    uint64_t mask; /* It selects those leading bits. */
    unsigned zeros;
    uint64_t missing, missing_keys[2];
} distinct_counter;

typedef struct {
    kl_column *column;
    bool whole;
    distinct_counter values;
} scalar;

struct kl_column_stats {
    const kl_encoding *encoding;
    kl_columns *columns;
    float *values;
    sums *dense, label;
    double weight, labelled_weight;
    KL_LIST(scalar) scalars;
    kl_quantile_sample sample;
    distinct_counter *fields;
    uint64_t *pending; /* [pending_limit, keys]. Keys are buffered, then counted one field at a time. */
    size_t pending_count, pending_limit;
    uint64_t records, entries, unlabelled;
    double entry_squares;
    kl_id_map class_ids;
    KL_LIST(kl_class) classes;
    bool too_many_classes;
};

static inline void add_value(sums *s, double value) {
    /* A branch on missing values would be mispredicted, so a missing value is replaced by the origin, which
     * adds nothing to the sums. */
    if (!s->count && !isnan(value)) s->origin = s->min = s->max = value;
    const double choices[] = {s->origin, value};
    s->count += !isnan(value);
    value = choices[!isnan(value)];
    double difference = value - s->origin;
    s->sum += difference;
    s->squares += difference * difference;
    s->min = KL_MIN(s->min, value);
    s->max = KL_MAX(s->max, value);
}

/* `count` is the number of values, or the sum of their weights. */
static kl_moments moments_of(const sums *s, double count, uint64_t records) {
    if (!(count > 0)) return (kl_moments){.missing = records};
    double shift = s->sum / count, variance = s->squares / count - shift * shift;
    return (kl_moments){s->origin + shift, sqrt(KL_MAX(variance, 0)), s->min, s->max, records - s->count};
}

static bool halve_sample(distinct_counter *c) {
    kl_id_map before = c->kept;
    bool ok = true;
    c->kept = (kl_id_map){0};
    c->mask = ~(UINT64_MAX >> ++c->zeros);
    for (size_t i = 0; ok && i < before.capacity; i++)
        if (before.slots[i].number_plus_one && !(before.slots[i].id & c->mask))
            ok = kl_id_map_add(&c->kept, before.slots[i].id, 0);
    free(before.slots);
    return ok;
}

static bool add_key(distinct_counter *c, uint64_t hash) {
    if ((hash & c->mask) || kl_id_map_find(&c->kept, hash) >= 0) return true;
    return kl_id_map_add(&c->kept, hash, 0) && (c->kept.count <= EXACT_KEYS || halve_sample(c));
}

/* Adds up to 64 keys. Nearly every key is either outside the sample or already in its home slot, so two
 * branch-free passes prefetch and compare those slots, and only the remaining keys take the slow path. */
static bool add_keys(distinct_counter *c, const uint64_t *keys, size_t stride, size_t count) {
    static const kl_id_slot none;
    const kl_id_slot *homes[64];
    uint64_t kept[64], unsettled = 0, missing = 0;
    const distinct_counter before = *c;
    for (size_t i = 0; i < count; i++) {
        uint64_t key = keys[i * stride];
        missing += (key == before.missing_keys[0]) | (key == before.missing_keys[1]);
        kept[i] = key & -(uint64_t) !(key & before.mask);
        homes[i] = before.kept.count ? kl_id_map_home(&before.kept, kept[i]) : &none;
        __builtin_prefetch(homes[i]);
    }
    for (size_t i = count; i--;) unsettled = 2 * unsettled + ((homes[i]->id != kept[i]) & (kept[i] != 0));
    c->missing += missing;
    for (; unsettled; unsettled &= unsettled - 1)
        if (!add_key(c, kept[__builtin_ctzll(unsettled)])) return false;
    return true;
}

static bool add_pending(kl_column_stats *stats) {
    size_t keys = stats->encoding->keys;
    bool ok = true;
    for (size_t field = 0; field < keys; field++)
        for (size_t at = 0; at < stats->pending_count; at += 64)
            ok &= add_keys(&stats->fields[field], stats->pending + at * keys + field, keys,
                           KL_MIN(stats->pending_count - at, 64));
    stats->pending_count = 0;
    return ok;
}

static void drop_classes(kl_column_stats *stats) {
    for (size_t i = 0; i < stats->classes.count; i++) free(stats->classes.at[i].text);
    stats->classes.count = 0;
    stats->too_many_classes = true;
}

static void add_weighted_label(kl_column_stats *stats, double value, double weight) {
    sums *s = &stats->label;
    if (!s->count++) s->origin = s->min = s->max = value;
    double difference = value - s->origin;
    s->sum += weight * difference;
    s->squares += weight * difference * difference;
    s->min = KL_MIN(s->min, value);
    s->max = KL_MAX(s->max, value);
    stats->labelled_weight += weight;
}

static bool add_label(kl_column_stats *stats, const kl_parsed_record *record) {
    kl_class class = {.count = 1, .weight = kl_record_weight(stats->encoding, record->bytes)};
    stats->weight += class.weight;
    memcpy(&class.id, record->bytes.at, 8);
    memcpy(&class.value, record->bytes.at, 8);
    stats->unlabelled += class.id == KL_NO_LABEL;
    if (!isnan(class.value)) add_weighted_label(stats, class.value, class.weight);
    if (class.id == KL_NO_LABEL || stats->too_many_classes) return true;
    int32_t place = kl_id_map_find(&stats->class_ids, class.id);
    if (place >= 0) {
        stats->classes.at[place].count++;
        stats->classes.at[place].weight += class.weight;
    } else if (stats->classes.count == (stats->columns->label.categorical ? KL_MAX_CLASSES : MOST_AMOUNTS) ||
               record->spelling.size > LONGEST_CLASS) {
        drop_classes(stats);
    } else {
        if (!kl_id_map_add(&stats->class_ids, class.id, stats->classes.count) ||
            !kl_list_push(&stats->classes, class))
            return false;
        return (stats->classes.at[stats->classes.count - 1].text =
                    strndup(record->spelling.at, record->spelling.size));
    }
    return true;
}

static bool add_scalars(kl_column_stats *stats) {
    bool ok = true;
    for (size_t n = 0; n < stats->scalars.count; n++) {
        scalar *s = &stats->scalars.at[n];
        if (!s->whole || isnan(stats->values[s->column->first])) continue;
        double value = stats->values[s->column->first] + s->column->origin;
        bool time = s->column->kind == KL_COLUMN_TIME;
        if (time) value /= KL_DAY_SECONDS;
        s->whole = fabs(value) < 0x1p63 && value == (double)(int64_t)value;
        if (s->whole && !time && stats->scalars.count <= MOST_COUNTED)
            ok &= add_key(&s->values, kl_mix((uint64_t)(int64_t)value + KL_GOLDEN));
    }
    kl_quantile_sample_add(&stats->sample, stats->values);
    return ok;
}

bool kl_column_stats_add(kl_column_stats *stats, const kl_parsed_record *record) {
    const kl_encoding *encoding = stats->encoding;
    bool ok = add_label(stats, record);
    kl_record_dense(encoding, record->bytes, stats->values);
    for (uint32_t i = 0; i < stats->columns->dense_width; i++) add_value(&stats->dense[i], stats->values[i]);
    ok &= add_scalars(stats);
    memcpy(stats->pending + stats->pending_count * encoding->keys, record->bytes.at + 8,
           8 * (size_t)encoding->keys);
    if (++stats->pending_count == stats->pending_limit) ok &= add_pending(stats);
    stats->entries += encoding->keys;
    stats->entry_squares += encoding->keys;
    for (size_t at = encoding->blank.size; at < record->bytes.size;
         at += sizeof(kl_sparse_feature), stats->entries++) {
        kl_sparse_feature entry;
        memcpy(&entry, record->bytes.at + at, sizeof entry);
        stats->entry_squares += (double)entry.value * entry.value;
        ok &= add_key(&stats->fields[entry.field],
                      entry.field < encoding->keys ? entry.key : kl_mix(entry.key));
    }
    stats->records++;
    return ok;
}

static int by_value(const void *a, const void *b) {
    return KL_COMPARE(((const kl_class *)a)->value, ((const kl_class *)b)->value);
}
static int by_bytes(const void *a, const void *b) {
    return strcmp(((const kl_class *)a)->text, ((const kl_class *)b)->text);
}

/* A parent's classes keep their order and spelling, and take this data's counts. */
static void count_inherited_classes(kl_column_stats *stats) {
    kl_columns *columns = stats->columns;
    kl_class *classes = columns->label.classes.at;
    for (size_t i = 0; i < columns->label.classes.count; i++) {
        int32_t place = stats->too_many_classes ? -1 : kl_id_map_find(&stats->class_ids, classes[i].id);
        classes[i].count = place < 0 ? 0 : stats->classes.at[place].count;
        classes[i].weight = place < 0 ? 0 : stats->classes.at[place].weight;
    }
    if (!columns->label.rest || columns->label.classes.count != 2) return;
    classes[0].count = stats->records - stats->unlabelled - classes[1].count;
    classes[0].weight = stats->weight - classes[1].weight;
}

static void finish_label(kl_column_stats *stats) {
    kl_columns *columns = stats->columns;
    columns->label.numeric = stats->label.count && stats->label.count + stats->unlabelled == stats->records;
    if (columns->label.numeric)
        columns->label.moments = moments_of(&stats->label, stats->labelled_weight, stats->records);
    if (columns->label.classes.count) {
        count_inherited_classes(stats);
        return;
    }
    if (stats->classes.count)
        qsort(stats->classes.at, stats->classes.count, sizeof(kl_class),
              columns->label.numeric ? by_value : by_bytes);
    free(columns->label.classes.at);
    columns->label.classes.at = stats->classes.at;
    columns->label.classes.count = columns->label.classes.capacity = stats->classes.count;
    stats->classes.at = NULL;
    stats->classes.count = 0;
}

static int by_key(const void *a, const void *b) {
    return KL_COMPARE(*(const uint32_t *)a, *(const uint32_t *)b);
}

/* The counter's sample has every key below some bound, and so the smallest of all. */
static bool keep_smallest_keys(const distinct_counter *c, kl_column *column) {
    for (size_t i = 0; i < c->kept.capacity; i++)
        if (c->kept.slots[i].number_plus_one &&
            !kl_list_push(&column->smallest_keys, (uint32_t)(c->kept.slots[i].id >> 32)))
            return false;
    if (column->smallest_keys.count)
        qsort(column->smallest_keys.at, column->smallest_keys.count, sizeof(uint32_t), by_key);
    column->smallest_keys.count = KL_MIN(column->smallest_keys.count, KL_SMALLEST_KEYS);
    return true;
}

static bool has_only_truths(const distinct_counter *c, const kl_column *column) {
    static const char *const spellings[] = {"true", "false", ""};
    size_t found = 0;
    for (size_t i = 0; i < KL_COUNT(spellings); i++)
        found += kl_id_map_find(&c->kept, kl_key_of(kl_text_of(spellings[i]), column->seed)) >= 0;
    return found == column->distinct;
}

static bool finish_field(const kl_column_stats *stats, kl_column *column) {
    const distinct_counter *c = &stats->fields[column->first];
    column->missing = c->missing;
    column->distinct = KL_MIN((uint64_t)c->kept.count << c->zeros,
                              stats->entries - stats->records * stats->encoding->keys + stats->records);
    if (column->kind != KL_COLUMN_CATEGORICAL) return true;
    column->whole = column->boolean && has_only_truths(c, column);
    /* The bound is below 1 because `distinct` is an estimate. */
    column->unique = !column->plain && !column->named && stats->records >= FEWEST_FOR_IDS &&
                     10 * column->distinct > 9 * stats->records;
    column->named = false; /* A table and its shards, which need no flag, must give the same model file. */
    return column->plain || keep_smallest_keys(c, column);
}

static bool finish_scalars(kl_column_stats *stats) {
    for (size_t n = 0; n < stats->scalars.count; n++) {
        const scalar *s = &stats->scalars.at[n];
        kl_moments *moments = &stats->columns->dense[s->column->first];
        if (moments->missing == stats->records) continue;
        s->column->whole = s->whole;
        if (s->whole)
            s->column->distinct = KL_MIN((uint64_t)s->values.kept.count << s->values.zeros, stats->records);
        moments->mean += s->column->origin;
        moments->min += s->column->origin;
        moments->max += s->column->origin;
    }
    return kl_quantile_sample_finish(&stats->sample);
}

bool kl_column_stats_finish(kl_column_stats *stats) {
    kl_columns *columns = stats->columns;
    if (!add_pending(stats) || !(columns->dense = calloc(columns->dense_width + 1, sizeof *columns->dense)))
        return false;
    columns->records = stats->records;
    columns->weight = stats->weight;
    columns->entries = stats->entries;
    columns->entry_squares = stats->entry_squares;
    for (uint32_t i = 0; i < columns->dense_width; i++)
        columns->dense[i] = moments_of(&stats->dense[i], (double)stats->dense[i].count, stats->records);
    for (kl_column *column = columns->list.at; column < columns->list.at + columns->list.count; column++) {
        if (column->kind == KL_COLUMN_LABEL) column->missing = stats->unlabelled;
        for (uint32_t i = 0; kl_column_is_dense(column) && i < column->width; i++)
            column->missing += columns->dense[column->first + i].missing;
        if (kl_column_is_field(column) && !finish_field(stats, column)) return false;
    }
    finish_label(stats);
    return finish_scalars(stats);
}

static bool prepare_columns(kl_column_stats *stats) {
    kl_columns *columns = stats->columns;
    for (kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++) {
        if (c->kind == KL_COLUMN_CATEGORICAL) {
            stats->fields[c->first].missing_keys[0] = kl_key_of(kl_text_of(""), c->seed);
            stats->fields[c->first].missing_keys[1] = kl_key_of(kl_text_of("?"), c->seed);
        }
        if (kl_column_is_scalar(c) && !kl_list_push(&stats->scalars, (scalar){.column = c, .whole = true}))
            return false;
    }
    return kl_quantile_sample_open(&stats->sample, columns);
}

kl_column_stats *kl_column_stats_open(const kl_encoding *encoding, kl_columns *columns) {
    kl_column_stats *stats = calloc(1, sizeof *stats);
    if (!stats) return NULL;
    *stats = (kl_column_stats){.encoding = encoding, .columns = columns};
    stats->values = calloc(columns->dense_width + 1, sizeof *stats->values);
    stats->dense = calloc(columns->dense_width + 1, sizeof *stats->dense);
    stats->fields = calloc(columns->fields + 1, sizeof *stats->fields);
    stats->pending_limit = KL_MIN(PENDING_KEYS / (encoding->keys + 1) + 1, PENDING_RECORDS);
    stats->pending = calloc(stats->pending_limit * encoding->keys + 1, sizeof *stats->pending);
    if (!stats->values || !stats->dense || !stats->fields || !stats->pending || !prepare_columns(stats)) {
        kl_column_stats_close(stats);
        return NULL;
    }
    return stats;
}

void kl_column_stats_close(kl_column_stats *stats) {
    if (!stats) return;
    drop_classes(stats);
    for (uint32_t field = 0; stats->fields && field < stats->columns->fields; field++)
        free(stats->fields[field].kept.slots);
    for (size_t i = 0; i < stats->scalars.count; i++) free(stats->scalars.at[i].values.kept.slots);
    free(stats->scalars.at);
    kl_quantile_sample_close(&stats->sample);
    free(stats->classes.at);
    free(stats->class_ids.slots);
    free(stats->values);
    free(stats->dense);
    free(stats->fields);
    free(stats->pending);
    free(stats);
}
