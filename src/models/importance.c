#include "models/importance.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/json.h"
#include "models/strongest_values.h"

enum { MOST_SAMPLE_NUMBERS = 1 << 26, PROGRESS_MS = 5000 };

typedef struct {
    const char *name;
    size_t column;
    double importance;
    json_t *values; /* It is owned, and NULL if the column has none. */
} finding;

typedef struct {
    kl_batch_predictor *predictor;
    kl_record_sample sample;
    double loss;
    double *predictions, *effects; /* [records, outputs] */
    KL_LIST(finding) findings;
} explanation;

static bool needs_names(const kl_predictor *model, size_t column) {
    return kl_column_has_values(model, column) && model->columns.list.at[column].kind != KL_COLUMN_SPARSE;
}

static kl_code take_sample(explanation *e, const kl_data_options *files, size_t limit, kl_error *err) {
    const kl_predictor *model = e->predictor->model;
    const kl_columns *columns = &model->columns;
    size_t outputs = model->network.arch.outputs;
    size_t numbers = columns->dense_width + 4 * (outputs + columns->entries / KL_MAX(columns->records, 1));
    kl_strings keep = {0};
    kl_scan *scan = NULL;
    kl_code rc = KL_OK;
    for (size_t i = 0; !rc && i < columns->list.count; i++)
        if (needs_names(model, i) && !kl_strings_add(&keep, columns->list.at[i].name))
            rc = kl_fail_memory(err);
    kl_scan_options how = {.labels = model->objective.classes ? KL_LABELS_CLASSES : KL_LABELS_NUMBERS,
                           .keep = (const char *const *)keep.at,
                           .keep_count = keep.count};
    if (!rc) rc = kl_scan_start(files, columns, how, &scan, err);
    if (!rc)
        rc = kl_record_sample_take(&e->sample, scan, KL_MIN(limit, MOST_SAMPLE_NUMBERS / numbers + 2), err);
    kl_scan_close(scan);
    kl_strings_free(&keep);
    if (rc) return rc;
    if (e->sample.records.count < 2)
        return kl_fail(err, KL_EDATA, 0, "the data needs at least 2 records to compare, and has %zu",
                       e->sample.records.count);
    e->predictions = calloc(e->sample.records.count * outputs, sizeof *e->predictions);
    e->effects = calloc(e->sample.records.count * outputs, sizeof *e->effects);
    return e->predictions && e->effects ? KL_OK : kl_fail_memory(err);
}

/* Runs the model on the sample, with the cells of `swapped` shuffled unless it is NULL. */
static kl_code predict(explanation *e, const kl_column *swapped, double *predictions, double *loss,
                       kl_error *err) {
    kl_batch_predictor *p = e->predictor;
    const kl_loss *objective = &p->model->objective;
    size_t count = e->sample.records.count, outputs = kl_loss_outputs(objective);
    double sum = 0, weight = 0;
    kl_batch batch;
    for (size_t first = 0; first < count; first += batch.count) {
        if (kl_record_sample_batch(&e->sample, &p->model->encoding, first,
                                   (uint32_t)KL_MIN(count - first, p->batch_size), swapped, &batch, err) ||
            kl_batch_predictor_run(p, &batch, err))
            return kl_error_code(err);
        sum += kl_loss_compute(objective, &batch, p->outputs.at, p->scratch.at) * batch.count;
        for (size_t r = 0; r < batch.count; r++) {
            weight += batch.weights[r] / objective->mean_weight;
            kl_loss_predictions(objective, p->outputs.at + r * outputs, predictions + (first + r) * outputs);
        }
    }
    *loss = sum / weight;
    return KL_OK;
}

static kl_code explain_column(explanation *e, size_t column, size_t kept, size_t most_values, kl_error *err) {
    const kl_predictor *model = e->predictor->model;
    double loss;
    if (predict(e, &model->columns.list.at[column], e->effects, &loss, err)) return kl_error_code(err);
    if (!kl_list_push(&e->findings,
                      (finding){model->columns.list.at[column].name, column, loss - e->loss, NULL}))
        return kl_fail_memory(err);
    if (!kl_column_has_values(model, column)) return KL_OK;
    for (size_t i = 0; i < e->sample.records.count * model->network.arch.outputs; i++)
        e->effects[i] = e->predictions[i] - e->effects[i];
    json_t *values =
        kl_strongest_values(&(kl_column_effects){model, &e->sample, column, kept, e->effects}, most_values);
    e->findings.at[e->findings.count - 1].values = values;
    return values ? KL_OK : kl_fail_memory(err);
}

static kl_code explain_columns(explanation *e, size_t most_values, const kl_log *log, kl_error *err) {
    const kl_predictor *model = e->predictor->model;
    uint64_t told_ms = kl_now_ms();
    for (size_t i = 0, kept = 0; i < model->columns.list.count; kept += needs_names(model, i++)) {
        if (kl_column_is_input(&model->columns.list.at[i]) && explain_column(e, i, kept, most_values, err))
            return err->code;
        if (kl_now_ms() - told_ms < PROGRESS_MS) continue;
        kl_logf(log, "%zu of %zu columns measured; a smaller --records is faster", i + 1,
                model->columns.list.count);
        told_ms = kl_now_ms();
    }
    return KL_OK;
}

static int by_falling_importance(const void *first, const void *second) {
    const finding *a = first, *b = second;
    return a->importance != b->importance ? KL_COMPARE(b->importance, a->importance)
                                          : KL_COMPARE(a->column, b->column);
}

static json_t *to_json(explanation *e) {
    json_t *importance = json_object(), *values = json_object();
    bool failed = false;
    if (e->findings.count) qsort(e->findings.at, e->findings.count, sizeof(finding), by_falling_importance);
    for (size_t i = 0; i < e->findings.count; i++) {
        const finding *f = &e->findings.at[i];
        failed |= json_object_set_new(importance, f->name, kl_json_real(f->importance)) ||
                  (f->values && json_object_set(values, f->name, f->values));
    }
    json_t *json = json_pack("{sI so so so}", "records", (json_int_t)e->sample.records.count,
                             kl_loss_name(&e->predictor->model->objective), kl_json_real(e->loss),
                             "importance", importance, "values", values);
    if (failed) json_decref(json);
    return failed ? NULL : json;
}

kl_code kl_explain(kl_batch_predictor *predictor, const kl_data_options *files, kl_explain_limits limits,
                   json_t **out, kl_error *err) {
    *out = NULL;
    explanation e = {.predictor = predictor};
    kl_code rc = take_sample(&e, files, limits.records, err);
    if (!rc) rc = predict(&e, NULL, e.predictions, &e.loss, err);
    if (!rc) rc = explain_columns(&e, limits.values, &files->log, err);
    if (!rc && !(*out = to_json(&e))) rc = kl_fail_memory(err);
    for (size_t i = 0; i < e.findings.count; i++) json_decref(e.findings.at[i].values);
    free(e.findings.at);
    free(e.predictions);
    free(e.effects);
    kl_record_sample_free(&e.sample);
    return rc;
}
