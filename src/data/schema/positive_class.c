#include "data/schema/positive_class.h"

#include <stdlib.h>

#include "data/schema/cell_value.h"

enum { CLASSES_LISTED = 8 };

static kl_code fail_unknown(const kl_columns *columns, const kl_column *label, kl_text name, kl_error *err) {
    kl_buf some = {0};
    size_t count = columns->label.classes.count;
    for (size_t i = 0; i < KL_MIN(count, CLASSES_LISTED); i++)
        kl_buf_printf(&some, "%s'%s'", i ? ", " : "; it has ",
                      kl_excerpt_of(kl_text_of(columns->label.classes.at[i].text)).text);
    kl_error_set(err, KL_EINVAL, 0, "--positive: the label '%s' has no class '%s'%s%s", label->name,
                 kl_excerpt_of(name).text, some.size && !some.failed ? (const char *)some.data : "",
                 count > CLASSES_LISTED ? " and more" : "");
    kl_buf_free(&some);
    return KL_EINVAL;
}

kl_code kl_class_find(const kl_columns *columns, const char *name, size_t *index, kl_error *err) {
    const kl_column *label = kl_columns_label(columns);
    if (!label) return kl_fail(err, KL_EINVAL, 0, "--positive: the data has no label; name it with --label");
    kl_cell cell = {.text = kl_text_of(name), .kind = KL_CELL_TEXT};
    double value;
    if (kl_cell_number(label, &cell, KL_MARK_POINT, &value) != KL_NUMBER) value = NAN;
    uint64_t id = kl_label_id(cell.text, value), loose = kl_text_loose_hash(cell.text);
    const kl_class *classes = columns->label.classes.at;
    for (*index = 0; *index < columns->label.classes.count; ++*index)
        if (classes[*index].id == id) return KL_OK;
    for (*index = 0; *index < columns->label.classes.count; ++*index)
        if (kl_text_loose_hash(kl_text_of(classes[*index].text)) == loose) return KL_OK;
    return fail_unknown(columns, label, cell.text, err);
}

/* The positive class is second already. */
static kl_code merge_others(kl_columns *columns, kl_error *err) {
    kl_class *classes = columns->label.classes.at;
    kl_buf text = {0};
    kl_buf_printf(&text, "not %s", classes[1].text);
    if (text.failed) return kl_fail_memory(err);
    kl_class rest = {.text = (char *)text.data, .value = NAN};
    rest.id = kl_label_id(kl_text_of(rest.text), NAN);
    for (size_t i = 0; i < columns->label.classes.count; i++) {
        if (i == 1) continue;
        rest.count += classes[i].count;
        rest.weight += classes[i].weight;
        free(classes[i].text);
    }
    classes[0] = rest;
    columns->label.classes.count = 2;
    columns->label.rest = columns->label.categorical = true;
    return KL_OK;
}

kl_code kl_columns_choose_positive(kl_columns *columns, const char *name, kl_error *err) {
    size_t index, count = columns->label.classes.count;
    if (kl_class_find(columns, name, &index, err)) return kl_error_code(err);
    if (count == 1 || (count == 2 && index == 1)) return KL_OK;
    if (columns->label.inherited)
        return kl_fail(
            err, KL_EINVAL, 0,
            "--positive: the parent model does not predict the probability of '%s'; leave the flag "
            "out, and give it to kilter predict",
            name);
    KL_SWAP(columns->label.classes.at[1], columns->label.classes.at[index]);
    return count == 2 ? KL_OK : merge_others(columns, err);
}
