#include "compat/edl/job_file.h"

#include "base/util.h"

#define OLD_GPU "alpha.kubernetes.io/nvidia-gpu"

/* Go reads the keys of JSON in any case, and so does this. */
static const struct {
    const char *from_part, *from, *to_part, *to;
} fields[] = {
    {"", "image", "", "image"},
    {"", "port", "paddle", "port"},
    {"", "ports_num", "paddle", "portsNum"},
    {"", "ports_num_for_sparse", "paddle", "portsNumForSparse"},
    {"", "passes", "paddle", "passes"},
    {"", "fault_tolerant", "paddle", "faultTolerant"},
    {"", "host_network", "paddle", "hostNetwork"},
    {"", "hostNetwork", "paddle", "hostNetwork"},
    {"", "volumes", "", "volumes"},
    {"", "VolumeMounts", "", "volumeMounts"},
    {"", "NodeSelector", "", "nodeSelector"},
    {"", "imagePullSecrets", "", "imagePullSecrets"},
    {"trainer", "entrypoint", "paddle", "entrypoint"},
    {"trainer", "workspace", "paddle", "workspace"},
    {"trainer", "passes", "paddle", "passes"}, /* EDL's own examples put it here. */
    {"trainer", "min-instance", "workers", "min"},
    {"trainer", "max-instance", "workers", "max"},
    {"trainer", "resources", "workers", "resources"},
    {"pserver", "min-instance", "servers", "count"},
    {"pserver", "resources", "servers", "resources"},
    {"master", "resources", "master", "resources"},
};

bool kl_is_edl_job(const json_t *document) {
    static const char group[] = "paddlepaddle.org/";
    return !strncmp(kl_text_at(document, "apiVersion"), group, strlen(group)) &&
           kl_is_at(document, "kind", "TrainingJob");
}

/* EDL, being in Go, could not tell a zero value from an absent field. */
static bool is_zero(const json_t *value) {
    return json_is_null(value) || (json_is_integer(value) && !json_integer_value(value)) ||
           (json_is_string(value) && !json_string_length(value));
}

static bool carry(const char *part, const char *key, const json_t *value, json_t *spec) {
    for (size_t i = 0; i < KL_COUNT(fields); i++) {
        if (strcasecmp(part, fields[i].from_part) != 0 || strcasecmp(key, fields[i].from) != 0) continue;
        json_object_set_new(*fields[i].to_part ? kl_at(spec, fields[i].to_part) : spec, fields[i].to,
                            json_deep_copy(value));
        return true;
    }
    return false;
}

static bool is_part(const char *key) {
    return !strcasecmp(key, "trainer") || !strcasecmp(key, "pserver") || !strcasecmp(key, "master");
}

static void carry_all(const char *part, json_t *from, json_t *spec, const kl_log *log) {
    const char *key;
    json_t *value;
    json_object_foreach(from, key, value) {
        if (!*part && is_part(key) && json_is_object(value))
            carry_all(key, value, spec, log);
        else if (!is_zero(value) && !carry(part, key, value, spec) &&
                 (strcmp(key, "max-instance") != 0 || !json_equal(value, kl_at(from, "min-instance"))))
            kl_logf(log, "warning: spec.%s%s%s has no effect", part, *part ? "." : "", key);
    }
}

/* Kubernetes dropped this name in 1.11. */
static void rename_gpus(json_t *quantities) {
    json_t *gpus = json_object_get(quantities, OLD_GPU);
    if (gpus && !json_object_set(quantities, "nvidia.com/gpu", gpus)) json_object_del(quantities, OLD_GPU);
}

kl_code kl_edl_convert(const json_t *document, const kl_log *log, json_t **resource, kl_error *err) {
    json_t *spec = json_pack("{ss s{} s{} s{} s{}}", "image", "paddlepaddle/paddlecloud-job", "paddle",
                             "workers", "servers", "master");
    carry_all("", kl_at(document, "spec"), spec, log);
    rename_gpus(kl_at(spec, "workers.resources.limits"));
    rename_gpus(kl_at(spec, "workers.resources.requests"));
    if (json_is_object(kl_at(spec, "imagePullSecrets")))
        json_object_set_new(spec, "imagePullSecrets", json_pack("[O]", kl_at(spec, "imagePullSecrets")));
    *resource = json_pack("{ss ss sO* so}", "apiVersion", KL_TRAINING_API, "kind", "TrainingJob", "metadata",
                          kl_at(document, "metadata"), "spec", spec);
    return *resource ? KL_OK : kl_fail_memory(err);
}
