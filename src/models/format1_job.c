#include "models/format1_job.h"

#include <stdlib.h>

#include "base/json.h"
#include "job/job_dir.h"

static const char *setting(const kl_spec *spec, const char *name) {
    return kl_json_get_text(json_object_get(spec->json, "settings"), name);
}

/* Every later built-in job says how it is validated. */
kl_spec *kl_format1_job_find(const char *folder) {
    kl_storage storage;
    kl_spec *spec = NULL;
    kl_error ignored;
    if (!folder || kl_storage_open(&storage, folder, &ignored) ||
        kl_job_dir_read_spec(&storage, &spec, &ignored))
        return NULL;
    if (spec && *setting(spec, "--model") && !*setting(spec, "--valid")) return spec;
    kl_spec_free(spec);
    return NULL;
}

const char *kl_format1_job_threads(const kl_spec *spec) { return spec ? setting(spec, "--threads") : "1"; }

void kl_format1_job_fill(const kl_spec *spec, kl_train_options *options) {
    if (!options->epochs) options->epochs = spec->job.epochs;
}

void kl_format1_job_restore(const kl_spec *spec, const kl_train_options *options, kl_hyperparams *params) {
    uint32_t groups = params->group_count = KL_MIN(params->group_count, KL_GROUP_LINEAR);
    if (spec->groups.count != groups) return;
    for (uint32_t g = 0; g < groups; g++)
        if (spec->groups.at[g].kind != params->groups[g].kind) return;
    for (uint32_t g = 0; g < groups; g++) params->groups[g] = spec->groups.at[g];
    kl_optimizers_apply_flags(options, params->groups);
    if (isnan(options->embedding_l2)) params->embedding_l2 = strtod(setting(spec, "--embedding-l2"), NULL);
}
