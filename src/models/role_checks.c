#include "models/role_checks.h"

#include <inttypes.h>

#include "data/dataset/row_reader.h"
#include "data/schema/column_names.h"
#include "models/architecture.h"

/* Without --label the last column is predicted, which is a mistake if only another is named like a label. */
static kl_code check_default_label(const kl_columns *columns, const kl_column *label, kl_error *err) {
    const kl_column *first = columns->list.at;
    if (label == first || kl_name_suggests_label(label->name)) return KL_OK;
    for (const kl_column *c = first; c < first + columns->list.count; c++) {
        /* Further along, a name such as y or class is as likely a coordinate's or a ticket's. */
        bool telling = c == first || strlen(c->name) > strlen("class") || !strcmp(c->name, "label");
        if (c->kind != KL_COLUMN_IGNORED && telling && kl_name_suggests_label(c->name))
            return kl_fail(
                err, KL_EINVAL, 0,
                "the label would be the last column, '%s', but '%s' looks like one; choose with --label",
                label->name, c->name);
    }
    return KL_OK;
}

/* Weights that undo the sampling of one class have two values, in the same numbers as the classes. */
static bool follows_classes(const kl_columns *columns, const kl_column *column) {
    const kl_moments *m = &columns->dense[column->first];
    if (columns->label.classes.count != 2 || !(m->min > 0 && m->max > m->min)) return false;
    double width = m->max - m->min, share = (m->mean - m->min) / width, records = (double)columns->records;
    double two_valued = width * sqrt(share * (1 - share)), count = (double)columns->label.classes.at[0].count;
    return fabs(m->deviation - two_valued) < 1e-6 * two_valued &&
           (fabs(share * records - count) < 0.5 || fabs((1 - share) * records - count) < 0.5);
}

static kl_code check_weights(const kl_columns *columns, kl_error *err) {
    const kl_column *weight = kl_columns_weight(columns);
    if (weight && !(columns->weight > 0))
        return kl_fail(err, KL_EDATA, 0, "every weight in column '%s' is 0", weight->name);
    for (const kl_column *c = columns->list.at; !weight && c < columns->list.at + columns->list.count; c++)
        if (c->kind == KL_COLUMN_NUMERIC && !c->named && !c->plain && !c->absent &&
            (kl_name_suggests_weight(c->name) ||
             (kl_name_may_be_weight(c->name) && follows_classes(columns, c))))
            return kl_fail(
                err, KL_EINVAL, 0,
                "column '%s' looks like the records' weights, which as a feature would give the label "
                "away; name it with --weight, or else with --ignore or --numeric",
                c->name);
    return KL_OK;
}

/* Gives the two commonest classes, and says whether so few records have another that those look like errors.
 */
static bool has_strays(const kl_columns *columns, const kl_class *usual[2]) {
    const kl_class *classes = columns->label.classes.at;
    if (columns->label.classes.count < 3) return false;
    usual[0] = classes, usual[1] = NULL;
    for (const kl_class *c = classes + 1; c < classes + columns->label.classes.count; c++) {
        if (!usual[1] || c->count > usual[1]->count) usual[1] = c;
        if (usual[1]->count > usual[0]->count) KL_SWAP(usual[0], usual[1]);
    }
    uint64_t strays = columns->records - usual[0]->count - usual[1]->count;
    return strays <= KL_MAX(2, columns->records / 1000) && 20 * strays <= usual[1]->count;
}

static kl_code name_first_stray(kl_row_reader *reader, const kl_class *usual[2], kl_error *err) {
    uint64_t label;
    do {
        bool got;
        if (kl_row_reader_next(reader, &got, err)) return err->code;
        if (!got) return kl_fail(err, KL_EDATA, 0, "the data changed while it was read");
        memcpy(&label, reader->record.data, sizeof label);
    } while (label == usual[0]->id || label == usual[1]->id || label == KL_NO_LABEL);
    const kl_source *source = reader->rows.block.source;
    return kl_fail(
        err, KL_EDATA, 0,
        "%s, %s %" PRIu64 ": the label '%s' is '%s', but '%s' or '%s' in nearly every other record; "
        "correct it, name the class to predict with --positive, or insist with --task",
        source->path, source->format->binary ? "record" : "line", reader->rows.row.line + 1,
        reader->encoding.label->name, kl_excerpt_of(reader->encoder.spelling).text,
        kl_excerpt_of(kl_text_of(usual[0]->text)).text, kl_excerpt_of(kl_text_of(usual[1]->text)).text);
}

static kl_code check_strays(const kl_data_options *files, const kl_columns *columns, kl_error *err) {
    const kl_class *usual[2];
    if (!has_strays(columns, usual)) return KL_OK;
    kl_input input;
    kl_row_reader reader = {0};
    kl_code rc = kl_input_resolve(files, NULL, &input, err);
    if (!rc) rc = kl_row_reader_open(&input, columns, files->skip_bad, &reader, err);
    if (!rc) rc = name_first_stray(&reader, usual, err);
    kl_row_reader_close(&reader);
    kl_input_free(&input);
    return rc;
}

kl_code kl_roles_check(const kl_train_options *options, const kl_data_options *files,
                       const kl_columns *columns, kl_error *err) {
    const kl_column *label = kl_columns_label(columns);
    bool regress = options->model == KL_MODEL_LINEAR || options->goal == KL_GOAL_REGRESSION;
    if (files->positive && regress)
        return kl_fail(err, KL_EINVAL, 0,
                       "--positive names a class, and a regression has none; leave it out");
    if (!label || !files->find_kinds) return KL_OK;
    if (check_weights(columns, err)) return err->code;
    if (columns->label.inherited) return KL_OK;
    if (!files->label && check_default_label(columns, label, err)) return err->code;
    return regress || options->goal != KL_NOT_CHOSEN ? KL_OK : check_strays(files, columns, err);
}
