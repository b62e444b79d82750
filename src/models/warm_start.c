#include "models/warm_start.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "client/spec_check.h"
#include "job/optimizer_settings.h"
#include "job/parent.h"
#include "job/run.h"
#include "models/predictor.h"

kl_code kl_warm_start_features(const kl_train_options *options, kl_features *features,
                               kl_parent_inputs *inputs, kl_error *err) {
    if (!options->parent) return KL_OK;
    const char *plan = kl_parent_metadata(options, KL_FEATURES_KEY);
    json_t *columns = json_loads(options->data.parent_columns, JSON_ALLOW_NUL, NULL),
           *transforms = plan ? json_loads(plan, 0, NULL) : NULL;
    kl_code rc = plan && !transforms ? kl_fail(err, KL_ECORRUPT, 0, KL_FEATURES_KEY " is damaged")
                                     : kl_columns_from_json(columns, &inputs->columns, err);
    if (!rc) rc = kl_features_from_json(transforms, &inputs->columns, features, err);
    json_decref(columns);
    json_decref(transforms);
    inputs->numbers = (uint32_t)features->numbers.count;
    inputs->fields = (uint32_t)features->fields.count;
    return rc ? kl_wrap(err, "cannot start from %s", kl_parent_path(options)) : KL_OK;
}

static bool keeps_optimizer(const kl_train_options *options, const kl_hyperparams *params, uint32_t group,
                            kl_optimizer *theirs) {
    return kl_parent_optimizer(options, group, theirs) && theirs->kind == params->groups[group].kind;
}

void kl_warm_start_hyperparams(const kl_train_options *options, kl_hyperparams *params) {
    params->job.start_from = ""; /* kl_warm_start_declare gives the client the parent that has been found. */
    params->job.earlier_steps = (uint64_t)kl_json_get_integer(options->parent, "total_steps");
    params->job.earlier_epochs = (uint32_t)kl_json_get_integer(options->parent, "total_epochs");
    const json_t *table = json_object_get(kl_parent_section(options, "tables"), KL_FEATURE_TABLE);
    if (table) params->table.init_scale = (float)kl_json_get_real(table, "init_scale");
    const char *penalty = kl_json_get_text(kl_parent_section(options, "settings"), "--embedding-l2");
    if (*penalty && kl_json_get_integer(options->parent_model, "dim") && isnan(options->embedding_l2))
        params->embedding_l2 = strtod(penalty, NULL);

    kl_optimizer groups[KL_GROUPS];
    for (uint32_t g = 0; g < KL_GROUPS; g++)
        if (!kl_parent_optimizer(options, g, &groups[g])) groups[g] = params->groups[g];
    kl_optimizers_apply_flags(options, groups);
    for (uint32_t g = 0; g < KL_GROUPS; g++)
        if (keeps_optimizer(options, params, g, &(kl_optimizer){0})) params->groups[g] = groups[g];
}

void kl_warm_start_report(const kl_train_options *options, const kl_hyperparams *params, const kl_log *log) {
    if (!options->parent) return;
    if (!json_object_get(options->parent, "checkpoint")) {
        kl_logf(log, "starting from %s, with no optimizer state", kl_parent_path(options));
        return;
    }
    kl_logf(log, "starting from step %lld of %s", (long long)kl_json_get_integer(options->parent, "step"),
            kl_parent_path(options));
    for (uint32_t g = 0; g < params->group_count; g++) {
        kl_optimizer theirs;
        if (g != KL_GROUP_BIASES && kl_parent_optimizer(options, g, &theirs) &&
            !kl_optimizers_share_state(&theirs, &params->groups[g]))
            kl_logf(log, "the %s optimizer differs from the parent's, so its state starts afresh",
                    g == KL_GROUP_TABLE ? "table's" : "weights'");
    }
}

static bool has_parents_data(const kl_train_options *options, const char *data_setting) {
    return !strcmp(kl_json_get_text(kl_parent_section(options, "settings"), "data"), data_setting);
}

uint64_t kl_warm_start_parent_held(const kl_train_options *options, const char *data_setting,
                                   uint64_t records) {
    if (!has_parents_data(options, data_setting)) return 0;
    return records - KL_MIN(kl_run_from_json(kl_parent_section(options, "job")).records, records);
}

/* The held records follow from the data, their number and the seed. */
kl_code kl_warm_start_check_held(const kl_train_options *options, const kl_hyperparams *params,
                                 const char *data_setting, kl_error *err) {
    if (!params->validation.held || !has_parents_data(options, data_setting)) return KL_OK;
    if (params->validation.held == options->parent_held &&
        params->job.seed == kl_run_from_json(kl_parent_section(options, "job")).seed)
        return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "%s has trained on records that this job would hold out, so they cannot tell when to stop; %s",
        kl_parent_path(options),
        options->parent_held
            ? "leave out --valid, --seed and the length to hold out the same records as it did"
            : "give --valid other files, or give --epochs with no --valid");
}

/* Along `axis` a tensor has the network's inputs, which begin with the parent's numbers. If the parent has
 * none of those inputs, it lacks the tensor. */
static kl_code widen(kl_spec *spec, const kl_weights *weights, uint32_t axis, uint64_t numbers,
                     kl_index_run embeddings, kl_error *err) {
    kl_index_runs runs = {.at = (kl_index_run[]){{.count = numbers}, embeddings}, .count = 2};
    if (!weights) return KL_OK;
    if (numbers || embeddings.count) return kl_spec_remap(spec, weights->name, axis, &runs, err);
    memset(weights->values, 0, kl_weights_count(weights) * sizeof(float));
    return kl_spec_start_afresh(spec, weights->name, err);
}

kl_code kl_warm_start_declare(const kl_train_options *options, const kl_parent_inputs *inputs,
                              kl_network *net, kl_client *client, kl_error *err) {
    const kl_architecture *arch = &net->arch;
    uint32_t numbers = inputs->numbers, fields = inputs->fields;
    kl_spec *spec = kl_client_unsealed_spec(client);
    if (!options->parent) return KL_OK;
    if (kl_spec_set_parent(spec, options->parent, err)) return err->code;
    if (arch->fields && !fields && kl_spec_start_afresh(spec, KL_FEATURE_TABLE, err)) return err->code;
    for (size_t t = 0; t < spec->tensors.count; t++) {
        const kl_tensor *tensor = &spec->tensors.at[t].declared;
        if (tensor->role == KL_FROZEN && !kl_parent_has_tensor(options, tensor->name) &&
            kl_spec_start_afresh(spec, tensor->name, err))
            return err->code;
    }
    if (arch->numbers != numbers && (widen(spec, net->linear, 1, numbers, (kl_index_run){0}, err) ||
                                     widen(spec, net->factors, 0, numbers, (kl_index_run){0}, err)))
        return err->code;
    if (arch->numbers == numbers && arch->fields == fields) return KL_OK;
    kl_index_run embeddings = {.to = arch->numbers, .from = numbers, .count = (uint64_t)fields * arch->dim};
    return widen(spec, net->layers[0].weight, 1, numbers, embeddings, err);
}
