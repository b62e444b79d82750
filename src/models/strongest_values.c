#include "models/strongest_values.h"

#include <stdlib.h>

#include "base/json.h"
#include "data/schema/cell_value.h"
#include "data/schema/split_cell.h"

/* A value is ranked as if it had this many more records with no effect. The effect of a rare value is mostly
 * that of the few cells that it was compared with. */
enum { PRIOR_RECORDS = 10 };

typedef struct {
    uint64_t key;
    size_t record;
} occurrence;

typedef struct {
    occurrence first;
    size_t records, class;
    double effect, strength;
} value;

typedef KL_LIST(occurrence) occurrences;
typedef KL_LIST(value) values;

bool kl_column_has_values(const kl_predictor *model, size_t column) {
    const kl_column *c = &model->columns.list.at[column];
    const kl_transform *t = &model->features.transforms.at[column];
    return !c->absent && t->has_field && (kl_column_is_field(c) || t->category);
}

static bool list_occurrences(const kl_column_effects *e, occurrences *out) {
    const kl_column *c = &e->model->columns.list.at[e->column];
    for (size_t r = 0; r < e->sample->records.count; r++) {
        const kl_sampled_record *record = &e->sample->records.at[r];
        uint32_t bits;
        if (kl_column_is_dense(c)) {
            memcpy(&bits, record->dense.at + c->first, sizeof bits);
            if (!kl_list_push(out, (occurrence){bits, r})) return false;
        }
        for (size_t i = 0; kl_column_is_field(c) && i < record->entries.count; i++) {
            kl_sparse_feature entry = record->entries.at[i];
            if (entry.field == c->first && kl_predictor_has_key(e->model, entry.key) &&
                !kl_list_push(out, (occurrence){entry.key, r}))
                return false;
        }
    }
    return true;
}

static int by_key(const void *first, const void *second) {
    const occurrence *a = first, *b = second;
    return a->key != b->key ? KL_COMPARE(a->key, b->key) : KL_COMPARE(a->record, b->record);
}

static int by_falling_strength(const void *first, const void *second) {
    const value *a = first, *b = second;
    return a->strength != b->strength ? KL_COMPARE(b->strength, a->strength) : by_key(&a->first, &b->first);
}

static value measure(const kl_column_effects *e, const occurrence *found, size_t count) {
    size_t outputs = e->model->network.arch.outputs;
    value v = {.first = *found, .records = count};
    for (size_t c = 0; c < outputs; c++) {
        double sum = 0, weight = 0;
        for (size_t i = 0; i < count; i++) {
            weight += e->sample->records.at[found[i].record].weight;
            sum += e->sample->records.at[found[i].record].weight * e->effects[found[i].record * outputs + c];
        }
        if (!c || sum / weight > v.effect) v.effect = sum / weight, v.class = c;
    }
    v.strength = fabs(v.effect) * (double)count / (double)(count + PRIOR_RECORDS);
    return v;
}

static bool rank_values(const kl_column_effects *e, values *out) {
    occurrences all = {0};
    bool ok = list_occurrences(e, &all);
    if (ok && all.count) qsort(all.at, all.count, sizeof *all.at, by_key);
    for (size_t first = 0, end = 0; ok && first < all.count; first = end) {
        while (end < all.count && all.at[end].key == all.at[first].key) end++;
        ok = kl_list_push(out, measure(e, all.at + first, end - first));
    }
    if (ok && out->count) qsort(out->at, out->count, sizeof *out->at, by_falling_strength);
    free(all.at);
    return ok;
}

/* The model keeps only hashes, so a name is the part of a record's cell that has the hash. */

static kl_text find_word(const kl_column *c, kl_text cell, uint64_t key) {
    uint64_t hash, shorter;
    for (kl_text rest = cell, before = cell; kl_next_word(&rest, &hash); before = rest) {
        if (kl_derive(c->seed, hash) != key) continue;
        kl_text word = {before.at, before.size - rest.size};
        while (kl_next_word(&(kl_text){word.at + 1, word.size - 1}, &shorter) && shorter == hash)
            word.at++, word.size--;
        return word;
    }
    return cell;
}

static bool has_key(const kl_column *c, kl_text item, uint64_t key, kl_buf *scratch) {
    kl_cell read = {.text = item, .kind = KL_CELL_TEXT}, exact = {.text = item, .kind = KL_CELL_STRING};
    return kl_key_of(kl_category_of(c, &read, KL_MARK_POINT, scratch), c->seed) == key ||
           kl_key_of(kl_category_of(c, &exact, KL_MARK_POINT, scratch), c->seed) == key;
}

static kl_text find_item(const kl_column *c, kl_text cell, uint64_t key, kl_buf *scratch) {
    for (const char *separator = KL_LIST_SEPARATORS; *separator; separator++) {
        kl_item_reader reader = kl_items_of(cell, *separator);
        for (kl_text item; kl_next_item(&reader, &item);)
            if (has_key(c, item, key, scratch)) return item;
    }
    return cell;
}

static json_t *name_of(const kl_column_effects *e, occurrence found) {
    const kl_column *c = &e->model->columns.list.at[e->column];
    if (c->kind == KL_COLUMN_SPARSE) return json_sprintf("%llu", (unsigned long long)found.key);
    const kl_buf *kept = &e->sample->records.at[found.record].kept;
    kl_text cells = {(const char *)kept->data, kept->size}, name = kl_next_kept_cell(&cells);
    for (size_t k = 0; k < e->kept; k++) name = kl_next_kept_cell(&cells);
    kl_buf scratch = {0};
    if (c->kind == KL_COLUMN_TEXT)
        name = find_word(c, name, found.key);
    else if (kl_column_is_field(c) && !has_key(c, name, found.key, &scratch))
        name = find_item(c, name, found.key, &scratch);
    json_t *json = kl_json_text(kl_text_normalise(name, &scratch).at);
    kl_buf_free(&scratch);
    return json;
}

json_t *kl_strongest_values(const kl_column_effects *e, size_t most) {
    const kl_predictor *model = e->model;
    values ranked = {0};
    json_t *list = json_array();
    bool ok = rank_values(e, &ranked);
    for (size_t i = 0; ok && i < KL_MIN(most, ranked.count); i++) {
        const value *v = &ranked.at[i];
        const char *class =
            model->objective.classes > 2 ? model->columns.label.classes.at[v->class].text : NULL;
        ok = !json_array_append_new(list, json_pack("{so so sI ss*}", "value", name_of(e, v->first), "effect",
                                                    kl_json_real(v->effect), "records",
                                                    (json_int_t)v->records, "class", class));
    }
    free(ranked.at);
    if (!ok) json_decref(list);
    return ok ? list : NULL;
}
