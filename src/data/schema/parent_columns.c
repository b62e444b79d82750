#include "data/schema/parent_columns.h"

#include <stdlib.h>

static bool has_no_names(const kl_columns *columns) {
    uint64_t number;
    for (size_t i = 0; i < columns->list.count; i++)
        if (!kl_number_read_u64(kl_text_of(columns->list.at[i].name), &number) || number != i) return false;
    return true;
}

static kl_code match_by_place(const kl_columns *columns, const kl_columns *parent, kl_column **matches,
                              kl_error *err) {
    if (columns->list.count != parent->list.count)
        return kl_fail(
            err, KL_EINVAL, 0,
            "the data has %zu columns and the parent model's had %zu, and without a header in both "
            "they cannot be matched",
            columns->list.count, parent->list.count);
    for (size_t i = 0; i < parent->list.count; i++) matches[i] = &columns->list.at[i];
    return KL_OK;
}

/* Finds, for each of the parent's columns, the data's column of that name: exactly, or else loosely. */
static kl_code match_by_name(const kl_columns *columns, const kl_columns *parent, kl_column **matches,
                             kl_error *err) {
    kl_names names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < parent->list.count; i++)
        ok = kl_names_add(&names, kl_text_of(parent->list.at[i].name), i);
    for (kl_column *c = columns->list.at; ok && c < columns->list.at + columns->list.count; c++) {
        kl_text name = kl_text_of(c->name);
        int32_t place = kl_names_find(&names, name);
        if (place >= 0 && (!matches[place] || kl_names_find_exact(&names, name) >= 0)) matches[place] = c;
    }
    kl_names_free(&names);
    return ok ? KL_OK : kl_fail_memory(err);
}

static kl_code check_match(const kl_column *old, const kl_column *match, kl_error *err) {
    if (!match || match->kind == old->kind || match->kind == KL_COLUMN_IGNORED) return KL_OK;
    if (match->kind == KL_COLUMN_LABEL)
        return kl_fail(err, KL_EINVAL, 0,
                       "the label would be '%s', which is %s in the parent model; name another with --label",
                       match->name, kl_column_kind_name(old->kind));
    if (!match->named || old->kind == KL_COLUMN_LABEL) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "--%s: column '%s' is %s in the parent model, and must stay so; leave it out of the flag",
                   kl_column_kind_name(match->kind), match->name, kl_column_kind_name(old->kind));
}

static bool is_input(const kl_column *column) {
    return kl_column_is_dense(column) || kl_column_is_field(column);
}

/* Without these checks, a file of something else would quietly turn the model into one of that. */
static kl_code check_related(const kl_columns *parent, kl_column **matches, bool label_named, kl_error *err) {
    const kl_column *lacked = NULL, *label = kl_columns_label(parent);
    bool shares_input = false;
    for (size_t i = parent->list.count; i--;) {
        if (!is_input(&parent->list.at[i])) continue;
        shares_input |= matches[i] != NULL;
        lacked = &parent->list.at[i];
    }
    if (lacked && !shares_input)
        return kl_fail(err, KL_EINVAL, 0,
                       "the data has none of the parent model's inputs, such as '%s'; give its columns the "
                       "same names, or train without --from",
                       lacked->name);
    if (!label || label_named || matches[label - parent->list.at]) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "the data lacks the parent model's label, '%s'; name the column that takes its place with "
                   "--label",
                   label->name);
}

/* The parent's column says how it is read, and will get the statistics of this data. */
static void continue_column(kl_column *old, const kl_column *match, bool weighted) {
    old->absent = old->kind != KL_COLUMN_IGNORED && (!match || match->kind == KL_COLUMN_IGNORED);
    old->missing = old->distinct = old->quantiles.count = old->smallest_keys.count = 0;
    old->whole = old->unique = false;
    /* The data's own label and weights take over from columns of other names. */
    bool replaced = old->kind == KL_COLUMN_LABEL || (old->kind == KL_COLUMN_WEIGHT && weighted);
    if (replaced && (!match || match->kind != old->kind)) {
        old->kind = KL_COLUMN_IGNORED;
        old->absent = old->named = old->boolean = false;
    }
}

static kl_code join(kl_columns *columns, kl_columns *parent, kl_column **matches, kl_error *err) {
    size_t inherited = parent->list.count;
    bool weighted = kl_columns_weight(columns);
    if (!kl_list_reserve(&parent->list, inherited + columns->list.count)) return kl_fail_memory(err);
    for (size_t i = 0; i < inherited; i++) {
        if (check_match(&parent->list.at[i], matches[i], err)) return err->code;
        continue_column(&parent->list.at[i], matches[i], weighted);
    }
    for (size_t i = 0; i < inherited; i++) {
        if (!matches[i]) continue;
        kl_column_free(matches[i]);
        *matches[i] = (kl_column){0};
    }
    for (size_t i = 0; i < columns->list.count; i++)
        if (columns->list.at[i].name) parent->list.at[parent->list.count++] = columns->list.at[i];
    columns->list.count = 0;
    KL_SWAP(columns->list, parent->list);
    KL_SWAP(columns->label, parent->label);
    columns->label.inherited = true;
    if (columns->list.count <= KL_MAX_COLUMNS) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "with the parent model's, there are more than the limit of %d columns",
                   KL_MAX_COLUMNS);
}

kl_code kl_columns_inherit(kl_columns *columns, kl_columns *parent, bool label_named, kl_error *err) {
    kl_column **matches = calloc(parent->list.count, sizeof(kl_column *));
    if (!matches) return kl_fail_memory(err);
    kl_code rc = has_no_names(columns) != has_no_names(parent) ? match_by_place(columns, parent, matches, err)
                                                               : match_by_name(columns, parent, matches, err);
    if (!rc) rc = check_related(parent, matches, label_named, err);
    if (!rc) rc = join(columns, parent, matches, err);
    free(matches);
    return rc;
}
