#include "serve/inference.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/printable.h"

/* Only a model of more than two classes has the second output. */
typedef enum { PREDICTION, PROBABILITIES } output;
static const char *const output_names[] = {"prediction", "probabilities"};

static bool has_many_classes(const kl_predictor *model) { return model->objective.classes > 2; }
static size_t output_count(const kl_predictor *model) { return 1 + has_many_classes(model); }
static bool is_class(const kl_predictor *model, output which) {
    return which == PREDICTION && has_many_classes(model);
}

/* A `width` of 0 leaves the second dimension out. */
static json_t *describe_tensor(const char *name, const char *datatype, json_int_t rows, json_int_t width) {
    return json_pack("{ss ss s[I o*]}", "name", name, "datatype", datatype, "shape", rows,
                     width ? json_integer(width) : NULL);
}

static json_t *describe_output(const kl_predictor *model, output which, json_int_t rows) {
    return describe_tensor(output_names[which], is_class(model, which) ? "BYTES" : "FP64", rows,
                           which == PROBABILITIES ? model->objective.classes : 0);
}

static json_t *describe_input(const kl_column *c) {
    const char *datatype = c->kind == KL_COLUMN_PIXELS    ? "UINT8"
                           : c->kind == KL_COLUMN_NUMERIC ? "FP64"
                                                          : "BYTES";
    return describe_tensor(c->name, datatype, -1, kl_column_is_dense(c) && c->width > 1 ? c->width : 0);
}

void kl_inference_metadata(const kl_predictor *model, const char *name, kl_buf *out) {
    json_t *inputs = json_array(), *outputs = json_array(),
           *description = json_loads(model->description, 0, NULL);
    for (size_t i = 0; i < model->columns.list.count; i++)
        if (kl_column_is_input(&model->columns.list.at[i]))
            out->failed |= json_array_append_new(inputs, describe_input(&model->columns.list.at[i]));
    for (size_t which = 0; which < output_count(model); which++)
        out->failed |= json_array_append_new(outputs, describe_output(model, which, -1));
    json_t *metadata =
        json_pack("{ss ss so so sO}", "name", name, "platform", "kilter_safetensors", "inputs", inputs,
                  "outputs", outputs, "classes", json_object_get(description, "classes"));
    kl_write_printable_json(out, metadata, JSON_COMPACT);
    json_decref(metadata);
    json_decref(description);
}

typedef struct {
    const kl_predictor *model;
    size_t rows;
    double *predictions;
    json_t *outputs;
    kl_buf binary;
    bool has_binary, given[KL_COUNT(output_names)];
} response;

static const char *likeliest_class(const response *r, size_t row) {
    size_t classes = r->model->objective.classes, best = 0;
    const double *probabilities = r->predictions + row * classes;
    for (size_t c = 1; c < classes; c++)
        if (probabilities[c] > probabilities[best]) best = c;
    return r->model->columns.label.classes.at[best].text;
}

static bool add_output(response *r, output which, bool binary) {
    bool classes = is_class(r->model, which), failed = false;
    size_t count = r->rows * (which == PROBABILITIES ? r->model->objective.classes : 1),
           start = r->binary.size;
    json_t *tensor = describe_output(r->model, which, (json_int_t)r->rows),
           *data = binary ? NULL : json_array();
    for (size_t i = 0; i < count; i++) {
        const char *class = classes ? likeliest_class(r, i) : NULL;
        if (!binary) {
            failed |=
                json_array_append_new(data, class ? json_string(class) : kl_json_real(r->predictions[i]));
        } else if (class) {
            kl_write_u32(&r->binary, (uint32_t)strlen(class));
            kl_write_bytes(&r->binary, class, strlen(class));
        } else {
            kl_write_f64(&r->binary, r->predictions[i]);
        }
    }
    if (binary) data = json_pack("{sI}", "binary_data_size", (json_int_t)(r->binary.size - start));
    r->has_binary |= binary;
    r->given[which] = true;
    failed |= json_object_set_new(tensor, binary ? "parameters" : "data", data);
    return !json_array_append_new(r->outputs, tensor) && !failed && !r->binary.failed;
}

static kl_code add_outputs(response *r, const kl_token *request, kl_error *err) {
    const kl_token *outputs = kl_token_get(request, "outputs"), *wanted = kl_token_next(outputs, NULL);
    bool all_binary =
        kl_token_is(kl_token_get(kl_token_get(request, "parameters"), "binary_data_output"), KL_TOKEN_TRUE);
    if (outputs && outputs->kind != KL_TOKEN_ARRAY && outputs->kind != KL_TOKEN_NULL)
        return kl_fail(err, KL_EDATA, 0, "\"outputs\" must be an array");
    for (size_t which = 0; !wanted && which < output_count(r->model); which++)
        if (!add_output(r, which, all_binary)) return kl_fail_memory(err);
    for (; wanted; wanted = kl_token_next(outputs, wanted)) {
        const char *name = kl_token_string(kl_token_get(wanted, "name"));
        const kl_token *parameters = kl_token_get(wanted, "parameters"),
                       *binary = kl_token_get(parameters, "binary_data");
        size_t which = 0;
        while (which < output_count(r->model) && strcmp(name, output_names[which]) != 0) which++;
        if (which == output_count(r->model))
            return kl_fail(err, KL_EDATA, 0, "the model has no output '%s'; ask for 'prediction'",
                           kl_excerpt_of(kl_text_of(name)).text);
        if (r->given[which]) return kl_fail(err, KL_EDATA, 0, "the output '%s' is asked for twice", name);
        if (kl_token_get(parameters, "classification") || kl_token_get(parameters, "shared_memory_region"))
            return kl_fail(err, KL_EDATA, 0,
                           "the extensions for classification and shared memory are not supported");
        if (!add_output(r, which, binary ? binary->kind == KL_TOKEN_TRUE : all_binary))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code write_response(const response *r, const char *name, const char *id, kl_buf *out,
                              size_t *json_bytes, kl_error *err) {
    json_t *json = json_pack("{ss ss* sO}", "model_name", name, "id", *id ? id : NULL, "outputs", r->outputs);
    kl_write_printable_json(out, json, JSON_COMPACT);
    json_decref(json);
    *json_bytes = r->has_binary ? out->size : 0;
    if (r->binary.size) kl_write_bytes(out, r->binary.data, r->binary.size);
    return out->failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_inference_respond(kl_predictor *model, const char *name, const kl_inference_request *request,
                             kl_buf *out, size_t *json_bytes, kl_error *err) {
    size_t count = request->rows * model->network.arch.outputs;
    if (count > KL_MAX_REQUEST_VALUES)
        return kl_fail(err, KL_EDATA, 0,
                       "the response would have more than the limit of %d values; send fewer rows",
                       KL_MAX_REQUEST_VALUES);
    response r = {.model = model,
                  .rows = request->rows,
                  .predictions = calloc(count + 1, sizeof(double)),
                  .outputs = json_array()};
    kl_code rc = r.predictions && r.outputs ? KL_OK : kl_fail_memory(err);
    if (!rc)
        rc = kl_predictor_predict(model, request->columns.at, request->columns.count, r.rows, r.predictions,
                                  err);
    if (!rc) rc = add_outputs(&r, request->json.list.at, err);
    if (!rc)
        rc = write_response(&r, name, kl_token_string(kl_token_get(request->json.list.at, "id")), out,
                            json_bytes, err);
    free(r.predictions);
    json_decref(r.outputs);
    kl_buf_free(&r.binary);
    return rc;
}
