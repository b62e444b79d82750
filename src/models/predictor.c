#include "models/predictor.h"

#include <stdlib.h>
#include <string.h>

#include "models/forward_backward.h"
#include "models/network_inputs.h"
#include "models/row_cache.h"
#include "params/key_search.h"

enum { SEARCH_BYTES = 256 };                        /* Finding a key reads about this much. */
enum { MOST_RECORDS = 256, MOST_FLOATS = 1 << 22 }; /* These bound a batch of usual records. */

/* What one thread needs to run the network. The first three are copies of the predictor's, and own only their
 * memory for a batch. */
struct kl_workspace {
    kl_features features;
    kl_sparse_scaler sparse_scaler;
    kl_network network;
    KL_LIST(uint32_t) starts;
    kl_row_cache row_cache;
    kl_workspace *next;
};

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

/* Nobody should have to supply a column of row ids that the model leaves out. */
static void drop_unused_inputs(kl_predictor *predictor) {
    for (size_t i = 0; i < predictor->columns.list.count; i++) {
        kl_column *c = &predictor->columns.list.at[i];
        c->absent |= kl_column_is_field(c) && !predictor->features.transforms.at[i].has_field;
    }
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
    if (!failed) drop_unused_inputs(predictor);
    return failed ? err->code : KL_OK;
}

static kl_code find_floats(const kl_model *file, const char *name, size_t count, const float **values,
                           kl_error *err) {
    kl_model_tensor tensor;
    if (kl_model_find(file, name, &tensor, err)) return kl_error_code(err);
    if (tensor.dtype != KL_F32 || tensor.size_bytes != count * sizeof(float))
        return kl_fail(err, KL_ECORRUPT, 0, "the tensor %s has the wrong size or type", name);
    *values = tensor.values;
    return KL_OK;
}

static kl_code open_network(kl_predictor *predictor, const kl_architecture *arch, kl_error *err) {
    kl_network *net = &predictor->network;
    kl_code rc = kl_network_open(net, arch, err);
    for (kl_weights *weights = net->weights; weights < net->weights + net->weight_count; weights++) {
        const float *mapped = NULL;
        if (!rc) rc = find_floats(predictor->file, weights->name, kl_weights_count(weights), &mapped, err);
        free(weights->values);
        free(weights->gradient);
        weights->values = (float *)mapped; /* A forward pass only reads them. */
        weights->gradient = NULL;
    }
    return rc;
}

static kl_code read_scales(kl_predictor *predictor, kl_error *err) {
    kl_sparse_scaler *scaler = &predictor->sparse_scaler;
    /* A model may have its scales from a parent, though its own data needed none. */
    scaler->used = kl_sparse_scaler_needed(&predictor->columns) ||
                   !kl_model_find(predictor->file, KL_SPARSE_SCALER_TENSOR, &(kl_model_tensor){0}, err);
    const float *sizes;
    if (!scaler->used) return KL_OK;
    if (find_floats(predictor->file, KL_SPARSE_SCALER_TENSOR, KL_SPARSE_SCALES, &sizes, err))
        return err->code;
    memcpy(scaler->sizes, sizes, sizeof scaler->sizes);
    return KL_OK;
}

/* A lookup of no keys checks the table, so that a file that is cut short is refused now. */
static kl_code find_keys(kl_predictor *predictor, kl_error *err) {
    const kl_architecture *arch = &predictor->network.arch;
    kl_model_tensor keys;
    if (!arch->fields) return KL_OK;
    if (kl_model_lookup(predictor->file, KL_FEATURE_TABLE, kl_row_width(arch), NULL, 0, NULL, err) ||
        kl_model_find(predictor->file, KL_FEATURE_TABLE ".keys", &keys, err))
        return kl_error_code(err);
    if (keys.dtype != KL_U64) return kl_fail(err, KL_ECORRUPT, 0, "the table's keys have the wrong type");
    predictor->keys = keys.values;
    predictor->key_count = keys.size_bytes / sizeof *predictor->keys;
    return KL_OK;
}

static kl_code describe(kl_predictor *predictor, kl_error *err) {
    const kl_columns *columns = &predictor->columns;
    const kl_architecture *arch = &predictor->network.arch;
    json_t *inputs = json_array(), *classes = json_array();
    bool failed = false;
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++)
        if (kl_column_is_input(c))
            failed |= json_array_append_new(inputs, json_pack("{ss ss sI}", "name", c->name, "kind",
                                                              kl_column_kind_name(c->kind), "width",
                                                              (json_int_t)c->width));
    for (uint32_t i = 0; i < predictor->objective.classes; i++)
        failed |= json_array_append_new(classes, json_string(columns->label.classes.at[i].text));
    json_t *json = json_pack("{ss so so si si}", "model", kl_model_name(arch->kind), "inputs", inputs,
                             "classes", classes, "outputs", (int)arch->outputs, "dim", (int)arch->dim);
    predictor->description = json && !failed ? json_dumps(json, JSON_COMPACT) : NULL;
    json_decref(json);
    return predictor->description ? KL_OK : kl_fail_memory(err);
}

kl_code kl_predictor_open(const char *path, kl_predictor **out, kl_error *err) {
    *out = NULL;
    kl_predictor *predictor = calloc(1, sizeof *predictor);
    if (!predictor) return kl_fail_memory(err);
    pthread_mutex_init(&predictor->lock, NULL);
    kl_architecture arch = {0};
    kl_code rc = kl_model_open(path, &predictor->file, err);
    if (!rc &&
        (read_description(predictor, &arch, err) || open_network(predictor, &arch, err) ||
         read_scales(predictor, err) || find_keys(predictor, err) || describe(predictor, err) ||
         kl_encoding_make(&predictor->columns, KL_PURPOSE_SCAN, KL_LABELS_UNUSED, &predictor->encoding, err)))
        rc = kl_wrap(err, "%s", path);
    if (rc)
        kl_predictor_close(predictor);
    else
        *out = predictor;
    return rc;
}

static void free_workspace(kl_workspace *w) {
    void *arrays[] = {w->features.batch.starts.at, w->features.batch.fields.at, w->features.batch.keys.at,
                      w->features.batch.values.at, w->network.scratch.at,       w->starts.at};
    for (size_t i = 0; i < KL_COUNT(arrays); i++) free(arrays[i]);
    kl_sparse_scaler_free(&w->sparse_scaler);
    kl_row_cache_free(&w->row_cache);
    free(w);
}

void kl_predictor_close(kl_predictor *predictor) {
    if (!predictor) return;
    for (kl_workspace *w = predictor->idle, *next; w; w = next) {
        next = w->next;
        free_workspace(w);
    }
    predictor->network.weight_count = 0; /* They are the mapping's. */
    kl_network_close(&predictor->network);
    kl_encoding_free(&predictor->encoding);
    kl_features_free(&predictor->features);
    kl_columns_free(&predictor->columns);
    kl_model_close(predictor->file);
    pthread_mutex_destroy(&predictor->lock);
    free(predictor->description);
    free(predictor);
}

const char *kl_predictor_describe(const kl_predictor *predictor) { return predictor->description; }

bool kl_predictor_reads(const kl_predictor *predictor, const char *name) {
    int32_t place = kl_names_find(&predictor->encoding.names, kl_text_of(name));
    return place >= 0 && kl_column_is_input(&predictor->columns.list.at[place]);
}

bool kl_predictor_has_key(const kl_predictor *predictor, uint64_t key) {
    size_t place = 0;
    if (predictor->key_count) kl_search(predictor->keys, predictor->key_count, &key, 1, &place);
    return predictor->key_count && predictor->keys[place] == key;
}

uint32_t kl_prediction_batch_size(const kl_architecture *arch, const kl_columns *columns) {
    uint64_t entries = columns->entries / KL_MAX(columns->records, 1);
    uint64_t floats = arch->numbers + arch->outputs + entries * kl_row_width(arch);
    return (uint32_t)KL_MAX(1, KL_MIN(MOST_RECORDS, MOST_FLOATS / floats));
}

/* Returns NULL if out of memory. */
static kl_workspace *take_workspace(kl_predictor *predictor) {
    pthread_mutex_lock(&predictor->lock);
    kl_workspace *w = predictor->idle;
    if (w) predictor->idle = w->next;
    pthread_mutex_unlock(&predictor->lock);
    if (!w && (w = malloc(sizeof *w)))
        *w = (kl_workspace){.features = predictor->features,
                            .sparse_scaler = predictor->sparse_scaler,
                            .network = predictor->network};
    return w;
}

static void return_workspace(kl_predictor *predictor, kl_workspace *w) {
    if (!w) return;
    /* A server would otherwise keep the memory of its largest request for ever. */
    if ((size_t)w->network.entries * kl_row_width(&w->network.arch) > 4 * (size_t)MOST_FLOATS) {
        free_workspace(w);
        return;
    }
    pthread_mutex_lock(&predictor->lock);
    w->next = predictor->idle;
    predictor->idle = w;
    pthread_mutex_unlock(&predictor->lock);
}

/* Gives the network `count` records of a batch, and their rows of the table. */
static kl_code set_inputs(const kl_predictor *predictor, kl_workspace *w, const kl_batch *batch, size_t first,
                          uint32_t count, kl_error *err) {
    if (!w || !kl_list_reserve(&w->starts, (size_t)count + 1)) return kl_fail_memory(err);
    uint32_t entry = batch->starts[first];
    for (size_t r = 0; r <= count; r++) w->starts.at[r] = batch->starts[first + r] - entry;
    kl_batch part = *batch;
    part.count = count;
    part.starts = w->starts.at;
    if (part.dense_width) part.dense += first * part.dense_width;
    if (entry) part.keys += entry, part.values += entry, part.fields += entry;
    kl_network *net = &w->network;
    if (kl_network_set_inputs(net, &w->features, &w->sparse_scaler, &part, err)) return kl_error_code(err);
    if (!net->entries) return KL_OK;
    return kl_row_cache_lookup(&w->row_cache, predictor->file, KL_FEATURE_TABLE, kl_row_width(&net->arch),
                               net->batch.keys, net->entries, net->rows, err);
}

typedef struct {
    kl_predictor *predictor;
    const kl_batch *batch;
    uint32_t part_size;
    float *outputs;
} run;

static kl_code run_part(void *context, uint32_t item, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    const run *r = context;
    size_t first = (size_t)item * r->part_size, width = r->predictor->network.arch.outputs;
    uint32_t count = (uint32_t)KL_MIN(r->part_size, r->batch->count - first);
    kl_workspace *w = take_workspace(r->predictor);
    kl_code rc = set_inputs(r->predictor, w, r->batch, first, count, err);
    if (!rc) {
        kl_network_forward(&w->network);
        memcpy(r->outputs + first * width, w->network.outputs, count * width * sizeof *r->outputs);
    }
    return_workspace(r->predictor, w);
    return rc;
}

kl_code kl_predictor_run(kl_predictor *predictor, const kl_batch *batch, kl_thread_pool *pool,
                         float *outputs, /* NOLINT(readability-non-const-parameter) */
                         kl_error *err) {
    if (!batch->count) return KL_OK;
    run r = {predictor, batch, kl_prediction_batch_size(&predictor->network.arch, &predictor->columns),
             outputs};
    uint64_t work =
        ((uint64_t)batch->starts[batch->count] + (uint64_t)batch->count * batch->dense_width) * SEARCH_BYTES;
    return kl_thread_pool_try(pool, (batch->count - 1) / r.part_size + 1, work, run_part, &r, err);
}

static void sum_embeddings(const kl_predictor *predictor, const kl_network *net, size_t record,
                           uint32_t field, float *sum) {
    size_t dim = net->arch.dim, width = kl_row_width(&net->arch);
    bool learnt = false;
    memset(sum, 0, dim * sizeof *sum);
    for (size_t e = net->batch.starts[record]; e < net->batch.starts[record + 1]; e++) {
        if (net->batch.fields[e] != field) continue;
        learnt = learnt || kl_predictor_has_key(predictor, net->batch.keys[e]);
        for (size_t k = 0; k < dim; k++)
            sum[k] += net->batch.values[e] * net->rows[(e + 1) * width - dim + k];
    }
    for (size_t k = 0; !learnt && k < dim; k++) sum[k] = NAN;
}

kl_code kl_predictor_embed_batch(kl_predictor *predictor, const kl_batch *batch, size_t column, float *out,
                                 kl_error *err) {
    kl_workspace *w = take_workspace(predictor);
    kl_code rc = set_inputs(predictor, w, batch, 0, batch->count, err);
    for (size_t r = 0; !rc && r < batch->count; r++)
        sum_embeddings(predictor, &w->network, r, predictor->features.transforms.at[column].field,
                       out + r * w->network.arch.dim);
    return_workspace(predictor, w);
    return rc;
}
