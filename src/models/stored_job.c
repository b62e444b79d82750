#include "models/stored_job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "models/predictor.h"

static const char *setting(const kl_spec *spec, const char *name) {
    return kl_json_get_text(json_object_get(spec->json, "settings"), name);
}

kl_spec *kl_stored_job_find(const char *folder) {
    kl_storage storage;
    kl_spec *spec = NULL;
    kl_error ignored;
    if (!folder || kl_storage_open(&storage, folder, &ignored) ||
        kl_job_dir_read_spec(&storage, &spec, &ignored))
        return NULL;
    if (spec && *setting(spec, "--model")) return spec;
    kl_spec_free(spec);
    return NULL;
}

/* Every later built-in job says how it is validated. */
bool kl_stored_job_is_format1(const kl_spec *spec) { return spec && !*setting(spec, "--valid"); }

const char *kl_stored_job_threads(const kl_spec *spec) { return spec ? setting(spec, "--threads") : "1"; }

void kl_stored_job_fill(const kl_spec *spec, kl_train_options *options) {
    if (!spec) return;
    if (!options->epochs && kl_stored_job_is_format1(spec)) options->epochs = spec->job.epochs;
    if (!options->batch_size && options->slots <= spec->job.batch_size)
        options->batch_size = spec->job.batch_size;
    if (options->model == KL_NOT_CHOSEN ||
        strcmp(setting(spec, "--model"), kl_model_name((kl_model_kind)options->model)) != 0)
        return;
    if (!options->hidden && kl_has_deep((kl_model_kind)options->model))
        options->hidden = setting(spec, "--hidden");
    unsigned long dim = strtoul(setting(spec, "--dim"), NULL, 10);
    if (!options->dim && dim <= KL_MAX_DIM && spec->tables.count) options->dim = (uint32_t)dim;
}

void kl_stored_job_features(const kl_spec *spec, const kl_columns *columns, kl_features *features) {
    if (!spec || features->transforms.count) return;
    json_t *plan =
        json_loads(kl_json_get_text(json_object_get(spec->json, "metadata"), KL_FEATURES_KEY), 0, NULL);
    kl_error other_data; /* The comparison of the specs names the difference. */
    if (plan && kl_features_from_json(plan, columns, features, &other_data)) kl_features_free(features);
    json_decref(plan);
}

static void restore_length(const kl_job *stored, const kl_train_options *options, kl_job *job) {
    if (!options->epochs && !options->max_steps && !stored->max_steps) job->epochs = stored->epochs;
    if (!job->monitor || !stored->monitor) return;
    if (!options->patience) job->patience = stored->patience;
    if (!options->eval_every) job->evaluate_every = stored->evaluate_every;
}

/* DeepFM's linear weights have not always had a group of their own. */
static void restore_optimizers(const kl_optimizers *stored, const kl_train_options *options,
                               kl_hyperparams *params) {
    if (stored->count == KL_GROUP_LINEAR) params->group_count = KL_MIN(params->group_count, KL_GROUP_LINEAR);
    if (stored->count != params->group_count) return;
    for (uint32_t g = 0; g < params->group_count; g++)
        if (stored->at[g].kind != params->groups[g].kind) return;
    for (uint32_t g = 0; g < params->group_count; g++) params->groups[g] = stored->at[g];
    kl_optimizers_apply_flags(options, params->groups);
}

bool kl_stored_job_restore(const kl_spec *spec, const kl_train_options *options, kl_hyperparams *params) {
    if (!spec) return false;
    const kl_hyperparams before = *params;
    restore_length(&spec->job, options, &params->job);
    restore_optimizers(&spec->groups, options, params);
    if (spec->tables.count) params->table.init_scale = spec->tables.at[0].declared.init_scale;
    /* The spec has only 15 digits of it, and a worker that starts before there is a spec uses all. */
    double penalty = strtod(setting(spec, "--embedding-l2"), NULL);
    if (isnan(options->embedding_l2) && fabs(penalty - params->embedding_l2) > 1e-13 * penalty)
        params->embedding_l2 = penalty;
    bool changed = params->job.epochs != before.job.epochs;
    for (uint32_t g = 0; g < params->group_count; g++) changed |= params->groups[g].lr != before.groups[g].lr;
    return changed;
}
