#include "models/parent_options.h"

#include <math.h>
#include <string.h>

#include "base/fs.h"
#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/parent_choice.h"
#include "job/optimizer_settings.h"
#include "job/run.h"
#include "models/optimizer_defaults.h"
#include "models/predictor.h"

json_t *kl_parent_section(const kl_train_options *options, const char *name) {
    return json_object_get(json_object_get(options->parent, "spec"), name);
}

const char *kl_parent_metadata(const kl_train_options *options, const char *name) {
    return json_string_value(json_object_get(kl_parent_section(options, "metadata"), name));
}

bool kl_parent_has_tensor(const kl_train_options *options, const char *tensor) {
    return json_object_get(kl_parent_section(options, "tensors"), tensor);
}

const char *kl_parent_path(const kl_train_options *options) {
    return kl_json_get_text(options->parent, "path");
}

bool kl_parent_optimizer(const kl_train_options *options, uint32_t group, kl_optimizer *out) {
    const json_t *json = json_array_get(kl_parent_section(options, "groups"), group);
    return json && !kl_optimizer_from_json(json, out, &(kl_error){0});
}

static kl_code refuse(const kl_train_options *options, const char *flag, const char *theirs, kl_error *err) {
    return kl_fail(err, KL_EINVAL, 0,
                   "cannot start from %s, which has another architecture: its %s is %s. Leave that flag out, "
                   "or train without --from",
                   kl_parent_path(options), flag, theirs);
}

static kl_code inherit_architecture(kl_train_options *options, kl_error *err) {
    const json_t *model = options->parent_model;
    const char *hidden = kl_json_get_text(model, "hidden");
    uint32_t dim = (uint32_t)kl_json_get_integer(model, "dim");
    bool classifies = json_is_true(json_object_get(model, "classify"));
    int goal = classifies ? KL_GOAL_CLASSIFICATION : KL_GOAL_REGRESSION;
    kl_model_kind kind;
    kl_layers layers;
    if (!kl_model_from_name(kl_json_get_text(model, "model"), &kind) || !options->data.parent_columns)
        return kl_fail(
            err, KL_EINVAL, 0,
            "cannot start from %s, which is not a model from `kilter train`: continue it with `kilter "
            "run --from`",
            kl_parent_path(options));
    if (kl_json_get_integer(model, "version") > KL_BUILT_IN_VERSION)
        return kl_fail(err, KL_EINVAL, 0, "cannot start from %s, which a newer Kilter made: upgrade this one",
                       kl_parent_path(options));
    if (options->model != KL_NOT_CHOSEN && options->model != (int)kind)
        return refuse(options, "--model", kl_model_name(kind), err);
    if (options->goal != KL_NOT_CHOSEN && options->goal != goal)
        return refuse(options, "--task", classifies ? "classification" : "regression", err);
    if (options->dim && dim && options->dim != dim)
        return refuse(options, "--dim", kl_path_of("%u", dim).text, err);
    if (options->hidden && kl_layers_parse(options->hidden, &layers, err)) return err->code;
    if (options->hidden && *hidden && strcmp(kl_layers_text(&layers).text, hidden) != 0)
        return refuse(options, "--hidden", hidden, err);
    options->model = (int)kind;
    options->goal = goal;
    if (dim) options->dim = dim;
    if (*hidden) options->hidden = hidden;
    return KL_OK;
}

/* A model file knows none of these. */
static void inherit_training(kl_train_options *options) {
    kl_optimizer dense, rows;
    if (!kl_parent_optimizer(options, KL_GROUP_WEIGHTS, &dense)) return;
    if (options->optimizer == KL_NOT_CHOSEN) options->optimizer = (int)dense.kind;
    if (options->table_optimizer == KL_NOT_CHOSEN && options->optimizer == (int)dense.kind &&
        kl_parent_optimizer(options, KL_GROUP_TABLE, &rows))
        options->table_optimizer = (int)rows.kind;
    if (options->optimizer == KL_SGD && dense.kind == KL_SGD && isnan(options->momentum) &&
        dense.momentum > 0) {
        options->momentum = dense.momentum;
        options->nesterov |= dense.nesterov;
    }

    kl_job job = kl_run_from_json(kl_parent_section(options, "job"));
    const json_t *table = json_object_get(kl_parent_section(options, "tables"), KL_FEATURE_TABLE);
    if (!options->batch_size && !options->slots && !options->max_batch_size) {
        options->batch_size = job.batch_size;
        options->slots = job.slots;
    }
    if (!options->seed.given) options->seed.value = job.seed;
    if (isnan(options->clip_norm)) options->clip_norm = job.clip_norm;
    bool restarts = json_object_get(kl_parent_section(options, "settings"), "--schedule");
    if (options->schedule == KL_NOT_CHOSEN && job.schedule.kind == KL_CONSTANT && !restarts)
        options->schedule = KL_CONSTANT;
    if (!options->admit_count) options->admit_count = (uint32_t)kl_json_get_integer(table, "admit_count");
    if (!options->evict_steps) options->evict_steps = (uint32_t)kl_json_get_integer(table, "evict_steps");
}

kl_code kl_parent_options_find(kl_train_options *options, const char *folder, bool thorough, kl_error *err) {
    const char *given = options->from ? options->from : kl_environment(KL_FROM_VARIABLE);
    if (!given) return KL_OK;
    if (kl_parent_choose(given, folder, thorough, &options->parent, err)) return err->code;
    options->parent_model = json_loads(kl_parent_metadata(options, KL_MODEL_KEY), 0, NULL);
    options->data.parent_columns = kl_parent_metadata(options, KL_COLUMNS_KEY);
    if (inherit_architecture(options, err)) return err->code;
    inherit_training(options);
    return KL_OK;
}
