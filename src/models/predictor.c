#include "models/predictor.h"

#include <stdlib.h>
#include <string.h>

#include "base/system_info.h"
#include "models/forward_backward.h"
#include "models/network_inputs.h"

enum { KEYS_AT_ONCE = 512, SEARCH_BYTES = 256 }; /* Finding a key reads about SEARCH_BYTES. */

/* Takes `json`, which is NULL if memory ran out. */
static kl_code declare_json(kl_client *client, const char *name, json_t *json, kl_error *err) {
    char *text = json ? json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
    kl_code rc = text ? kl_client_add_metadata(client, name, text, err) : kl_fail_memory(err);
    free(text);
    json_decref(json);
    return rc;
}

kl_code kl_predictor_declare(kl_client *client, const kl_architecture *arch, const kl_loss *objective,
                             const kl_features *features, kl_error *err) {
    bool classify = objective->classes > 0;
    json_t *model = json_pack("{si ss sb si ss}", "version", features->implied ? 1 : KL_BUILT_IN_VERSION,
                              "model", kl_model_name(arch->kind), "classify", classify, "dim", (int)arch->dim,
                              "hidden", kl_layers_text(&arch->hidden).text);
    if (declare_json(client, KL_MODEL_KEY, model, err)) return err->code;
    if (declare_json(client, KL_COLUMNS_KEY, kl_columns_to_json(features->columns, classify), err))
        return err->code;
    return features->implied ? KL_OK
                             : declare_json(client, KL_FEATURES_KEY, kl_features_to_json(features), err);
}

static kl_code read_json(const kl_model *file, const char *name, json_t **out, kl_error *err) {
    const char *text = kl_model_metadata(file, name);
    if (!text)
        return kl_fail(err, KL_EDATA, 0,
                       "not a model from `kilter train`; load it in the program that trained it");
    *out = json_loads(text, JSON_ALLOW_NUL, NULL);
    return *out ? KL_OK : kl_fail(err, KL_ECORRUPT, 0, "%s is damaged", name);
}

static kl_code check_version(const json_t *model, kl_error *err) {
    if (json_integer_value(json_object_get(model, "version")) <= KL_BUILT_IN_VERSION) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "made by a newer Kilter; upgrade to read it");
}

static kl_code parse_architecture(kl_predictor *predictor, json_t *json, kl_architecture *arch,
                                  kl_error *err) {
    json_int_t dim;
    const char *name, *hidden;
    int classify;
    if (json_unpack(json, "{ss sb sI ss}", "model", &name, "classify", &classify, "dim", &dim, "hidden",
                    &hidden) ||
        !kl_model_from_name(name, &arch->kind) || dim < 0 || dim > KL_MAX_DIM ||
        (*hidden && kl_layers_parse(hidden, &arch->hidden, err)))
        return kl_fail(err, KL_ECORRUPT, 0, KL_MODEL_KEY " is damaged");
    predictor->objective = kl_loss_of(&predictor->columns, classify);
    arch->dim = (uint32_t)dim;
    arch->numbers = (uint32_t)predictor->features.numbers.count;
    arch->fields = (uint32_t)predictor->features.fields.count;
    arch->outputs = kl_loss_outputs(&predictor->objective);
    if ((classify && predictor->objective.classes < 2) || (!arch->numbers && !arch->fields) ||
        kl_has_deep(arch->kind) != (arch->hidden.count > 0) || kl_has_embeddings(arch) != (arch->dim > 0))
        return kl_fail(err, KL_ECORRUPT, 0, KL_MODEL_KEY " does not fit " KL_COLUMNS_KEY);
    return KL_OK;
}

static kl_code read_description(kl_predictor *predictor, kl_architecture *arch, kl_error *err) {
    json_t *model = NULL, *columns = NULL, *features = NULL;
    bool failed = read_json(predictor->file, KL_MODEL_KEY, &model, err) || check_version(model, err) ||
                  read_json(predictor->file, KL_COLUMNS_KEY, &columns, err) ||
                  kl_columns_from_json(columns, &predictor->columns, err) ||
                  (kl_model_metadata(predictor->file, KL_FEATURES_KEY) &&
                   read_json(predictor->file, KL_FEATURES_KEY, &features, err)) ||
                  kl_features_from_json(features, &predictor->columns, &predictor->features, err) ||
                  parse_architecture(predictor, model, arch, err);
    json_decref(model);
    json_decref(columns);
    json_decref(features);
    return failed ? err->code : KL_OK;
}

static kl_code read_floats(const kl_model *file, const char *name, float *values, size_t count,
                           kl_error *err) {
    kl_model_tensor tensor;
    if (kl_model_find(file, name, &tensor, err)) return err->code;
    if (tensor.dtype != KL_F32 || tensor.size_bytes != count * sizeof(float))
        return kl_fail(err, KL_ECORRUPT, 0, "the tensor %s has the wrong size or type", name);
    memcpy(values, tensor.values, tensor.size_bytes);
    return KL_OK;
}

static kl_code read_weights(kl_predictor *predictor, kl_error *err) {
    for (uint32_t i = 0; i < predictor->network.weight_count; i++) {
        kl_weights *weights = &predictor->network.weights[i];
        if (read_floats(predictor->file, weights->name, weights->values, kl_weights_count(weights), err))
            return err->code;
    }
    kl_sparse_scaler *sparse_scaler = &predictor->sparse_scaler;
    /* A model may have its scales from a parent, though its own data needed none. */
    sparse_scaler->used =
        kl_sparse_scaler_needed(&predictor->columns) ||
        !kl_model_find(predictor->file, KL_SPARSE_SCALER_TENSOR, &(kl_model_tensor){0}, err);
    return sparse_scaler->used ? read_floats(predictor->file, KL_SPARSE_SCALER_TENSOR, sparse_scaler->sizes,
                                             KL_SPARSE_SCALES, err)
                               : KL_OK;
}

kl_code kl_predictor_open(kl_predictor *predictor, const char *path, kl_error *err) {
    kl_architecture arch = {0};
    *predictor = (kl_predictor){.thread_pool = kl_thread_pool_new(kl_usable_cores())};
    if (kl_model_open(path, &predictor->file, err)) return err->code;
    if (read_description(predictor, &arch, err) || kl_network_open(&predictor->network, &arch, err) ||
        read_weights(predictor, err))
        return kl_wrap(err, "%s", path);
    return KL_OK;
}

void kl_predictor_close(kl_predictor *predictor) {
    kl_thread_pool_free(predictor->thread_pool);
    kl_network_close(&predictor->network);
    kl_sparse_scaler_free(&predictor->sparse_scaler);
    kl_features_free(&predictor->features);
    kl_columns_free(&predictor->columns);
    kl_model_close(predictor->file);
}

uint32_t kl_prediction_batch_size(const kl_architecture *arch, const kl_columns *columns) {
    enum { MOST_RECORDS = 256, MOST_FLOATS = 1 << 22 };
    uint64_t entries = columns->entries / KL_MAX(columns->records, 1);
    uint64_t floats = arch->numbers + arch->outputs + entries * kl_row_width(arch);
    return (uint32_t)KL_MAX(1, KL_MIN(MOST_RECORDS, MOST_FLOATS / floats));
}

static kl_code look_up_keys(void *context, uint32_t item, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    const kl_predictor *predictor = context;
    const kl_network *net = &predictor->network;
    size_t first = (size_t)item * KEYS_AT_ONCE;
    uint32_t width = kl_row_width(&net->arch);
    return kl_model_lookup(predictor->file, KL_FEATURE_TABLE, width, net->batch.keys + first,
                           KL_MIN(net->entries - first, KEYS_AT_ONCE), net->rows + first * width, err);
}

kl_code kl_predictor_run(kl_predictor *predictor, const kl_batch *batch, kl_error *err) {
    kl_network *net = &predictor->network;
    if (kl_network_set_inputs(net, &predictor->features, &predictor->sparse_scaler, batch, err))
        return err->code;
    uint32_t items = (uint32_t)((net->entries + KEYS_AT_ONCE - 1) / KEYS_AT_ONCE);
    if (kl_thread_pool_try(predictor->thread_pool, items, net->entries * SEARCH_BYTES, look_up_keys,
                           predictor, err))
        return err->code;
    kl_network_forward(net);
    return KL_OK;
}
