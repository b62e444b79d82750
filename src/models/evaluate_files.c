#include "models/evaluate_files.h"

#include <stdlib.h>

#include "base/json.h"
#include "data/dataset/sequential_scan.h"
#include "models/curves.h"
#include "models/group_metrics.h"
#include "models/metrics.h"

typedef struct {
    double all, unseen;
} value_weights;

typedef struct {
    kl_batch_predictor *predictor;
    kl_scan *scan;
    const char *group;
    uint64_t records;
    kl_model_metrics metrics;
    value_weights *fields; /* There is one for each of the records' fields. */
    KL_LIST(kl_ranked_record) ranked;
} evaluation;

static float weight_of(const kl_batch *batch, size_t record) {
    return batch->weights ? batch->weights[record] : 1;
}

static void count_unseen(evaluation *e, const kl_batch *batch) {
    for (size_t r = 0; r < batch->count; r++) {
        for (size_t i = batch->starts[r]; i < batch->starts[r + 1]; i++) {
            value_weights *field = &e->fields[batch->fields[i]];
            field->all += weight_of(batch, r);
            if (!kl_predictor_has_key(e->predictor->model, batch->keys[i]))
                field->unseen += weight_of(batch, r);
        }
    }
}

static kl_code add_ranked(evaluation *e, const kl_batch *batch, kl_error *err) {
    for (uint32_t r = 0; r < batch->count; r++) {
        kl_text cells = kl_scan_kept(e->scan, r), group = kl_next_kept_cell(&cells);
        kl_ranked_record record = {.group = kl_hash(group.at, group.size, 0),
                                   .gain =
                                       e->metrics.objective.classes ? batch->classes[r] : batch->labels[r],
                                   .score = e->predictor->outputs.at[r],
                                   .weight = weight_of(batch, r)};
        if (group.size && record.weight > 0 && !kl_list_push(&e->ranked, record)) return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code read_all(evaluation *e, kl_error *err) {
    kl_batch_predictor *p = e->predictor;
    for (kl_batch batch;; e->records += batch.count) {
        if (kl_scan_next(e->scan, p->batch_size, &batch, err)) return err->code;
        if (!batch.count) break;
        if (kl_batch_predictor_measure(p, &batch, &e->metrics, err) ||
            (e->group && add_ranked(e, &batch, err)))
            return err->code;
        count_unseen(e, &batch);
    }
    if (!(e->metrics.records > 0))
        return kl_fail(err, KL_EDATA, 0, "the data has no record%s",
                       e->records ? " with a weight above 0" : "s");
    if (e->group && !e->ranked.count)
        return kl_fail(err, KL_EDATA, 0, "--group: no record has a value in column '%s'", e->group);
    return KL_OK;
}

static json_t *unseen_shares(const evaluation *e) {
    const kl_predictor *model = e->predictor->model;
    json_t *shares = json_object();
    for (size_t i = 0; i < model->columns.list.count; i++) {
        const kl_column *c = &model->columns.list.at[i];
        if (!kl_column_is_field(c) || c->absent || !model->features.transforms.at[i].has_field) continue;
        value_weights field = e->fields[c->first];
        if (!json_object_set_new(shares, c->name, json_real(field.all > 0 ? field.unseen / field.all : 0)))
            continue;
        json_decref(shares);
        return NULL;
    }
    return shares;
}

static json_t *to_json(evaluation *e) {
    const kl_loss *objective = &e->metrics.objective;
    const kl_auc *auc = &e->metrics.auc;
    json_t *json = json_pack("{sI sI}", "records", (json_int_t)e->records, "skipped_records",
                             (json_int_t)kl_scan_skipped(e->scan, 0));
    bool failed = json_object_update_new(json, kl_model_metrics_to_json(&e->metrics));
    if (objective->classes == 2)
        failed |= json_object_update_new(
            json, json_pack("{so so so so}", "positive",
                            kl_json_text(e->predictor->model->columns.label.classes.at[1].text), "pr_auc",
                            kl_json_real(kl_average_precision(auc)), "calibration", kl_calibration_curve(auc),
                            "roc", kl_roc_curve(auc)));
    failed |= json_object_set_new(json, "unseen", unseen_shares(e));
    if (e->group)
        failed |= json_object_set_new(json, "by_group",
                                      kl_group_metrics(e->ranked.at, e->ranked.count, objective->classes));
    if (failed) json_decref(json);
    return failed ? NULL : json;
}

kl_code kl_evaluate_files(kl_batch_predictor *predictor, const kl_data_options *files, const char *group,
                          json_t **out, kl_error *err) {
    const kl_predictor *model = predictor->model;
    *out = NULL;
    if (group && model->objective.classes > 2)
        return kl_fail(err, KL_EINVAL, 0, "--group ranks by one score, and this model has %u classes",
                       model->objective.classes);
    evaluation e = {.predictor = predictor,
                    .group = group,
                    .metrics.objective = model->objective,
                    .fields = calloc((size_t)model->columns.fields + 1, sizeof *e.fields)};
    kl_scan_options how = {.labels = model->objective.classes ? KL_LABELS_CLASSES : KL_LABELS_NUMBERS,
                           .keep = &e.group,
                           .keep_count = group != NULL};
    kl_code rc = e.fields ? kl_scan_start(files, &model->columns, how, &e.scan, err) : kl_fail_memory(err);
    if (!rc) rc = read_all(&e, err);
    if (!rc && !(*out = to_json(&e))) rc = kl_fail_memory(err);
    kl_scan_close(e.scan);
    kl_model_metrics_free(&e.metrics);
    free(e.fields);
    free(e.ranked.at);
    return rc;
}
