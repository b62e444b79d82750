#include "operator/training_job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"
#include "operator/crd_schema.h"
#include "operator/template_merge.h"
#include "storage/storage.h"

/* A pod's host name, NAME-worker-1023, must fit in 63 bytes. */
enum { LONGEST_NAME = 48, DEFAULT_RETRIES = 2 };

/* The API server drops empty fields, so they must not affect the revision. */
static void drop_empty(json_t *object) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        drop_empty(value);
        if (json_is_null(value) || (json_is_object(value) && !json_object_size(value)))
            json_object_del(object, key);
    }
}

static kl_code set_revision(const json_t *resource, kl_training_job *job, kl_error *err) {
    json_t *fixed = json_is_object(job->spec) ? json_deep_copy(job->spec) : json_object();
    json_object_del(fixed, "suspend");
    json_object_del(fixed, "ttlSecondsAfterFinished");
    if (job->queued) { /* Kueue admits a Job to one queue, and at one size. */
        json_object_set(fixed, "queue", json_object_get(job->labels, KL_QUEUE_LABEL));
    } else {
        json_object_del(kl_at(fixed, "workers"), "count");
        json_object_del(kl_at(fixed, "workers"), "max");
    }
    if (!job->paddle) json_object_del(kl_at(fixed, "servers"), "count");
    drop_empty(fixed);
    char *text = json_dumps(fixed, JSON_SORT_KEYS | JSON_COMPACT);
    json_decref(fixed);
    if (!text) return kl_fail_memory(err);
    const char *attempt = kl_annotation_of(resource, KL_ATTEMPT_ANNOTATION);
    uint64_t seed = kl_hash(attempt, strlen(attempt), kl_hash(job->uid, strlen(job->uid), 0));
    snprintf(job->revision, sizeof job->revision, "%016" PRIx64, kl_hash(text, strlen(text), seed));
    free(text);
    return KL_OK;
}

static kl_code check_name(const char *name, kl_error *err) {
    size_t length = strlen(name);
    if (!length) return kl_fail(err, KL_EINVAL, 0, "metadata.name is missing");
    if (length <= LONGEST_NAME && strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-") == length &&
        name[0] != '-' && name[length - 1] != '-')
        return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "metadata.name must be at most %d small letters, digits and dashes",
                   LONGEST_NAME);
}

static bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length && folder[length - 1] == '/') length--;
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

static bool is_mounted(const kl_training_job *job, const char *path) {
    if (kl_is_bucket_url(path)) return true;
    bool mounted = kl_at(job->spec, "volume") && is_within(path, KL_DATA_MOUNT);
    const json_t *mount;
    size_t i;
    json_array_foreach(kl_at(job->spec, "volumeMounts"), i, mount) {
        mounted |= is_within(path, kl_text_at(mount, "mountPath"));
    }
    return mounted && !strstr(path, "/..");
}

static kl_code check_folder(const kl_training_job *job, kl_error *err) {
    const json_t *volume = kl_at(job->spec, "volume");
    kl_path out = kl_training_job_out(job);
    bool is_in_bucket = kl_is_bucket_url(out.text);
    if (is_in_bucket && kl_storage_open(&(kl_storage){0}, out.text, err)) return kl_wrap(err, "spec.out");
    bool is_shared =
        json_object_size(volume) == 1 && !kl_at(volume, "emptyDir") && !kl_at(volume, "ephemeral");
    if (!is_shared && (volume || !is_in_bucket))
        return kl_fail(
            err, KL_EINVAL, 0,
            "spec.volume must name one volume that all pods share, such as {persistentVolumeClaim: "
            "{claimName: NAME}}; or leave it out, and give spec.out as s3://BUCKET/PATH");
    if (kl_is_at(job->spec, "from", out.text))
        return kl_fail(err, KL_EINVAL, 0,
                       "spec.from is the job's own folder: give the new job another name or spec.out");
    bool sees_parent = !kl_at(job->spec, "from") || is_mounted(job, kl_text_at(job->spec, "from"));
    if (sees_parent && is_mounted(job, out.text)) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "spec.%s must be under " KL_DATA_MOUNT " or one of spec.volumeMounts",
                   sees_parent ? "out" : "from");
}

static kl_code check_own(const kl_training_job *job, kl_error *err) {
    if (kl_at(job->spec, "train") && kl_at(job->spec, "threads"))
        return kl_fail(err, KL_EINVAL, 0, "spec.threads is for spec.command: put --threads into spec.train");
    if (!job->servers && kl_at(job->spec, "servers"))
        return kl_fail(err, KL_EINVAL, 0, "spec.servers does not go with all-reduce, which has none");
    if (job->servers && job->servers < job->replicas)
        return kl_fail(err, KL_EINVAL, 0, "spec.servers.count is below spec.replicas");
    return check_folder(job, err);
}

/* Returns a mount's volume if pods can write to it and it outlives them, and otherwise NULL. */
static const json_t *lasting_volume(const kl_training_job *job, const json_t *mount) {
    static const char *const unfit[] = {"emptyDir",  "ephemeral",   "configMap", "secret",
                                        "projected", "downwardAPI", "image",     "gitRepo"};
    size_t i;
    const json_t *volume;
    if (json_is_true(kl_at(mount, "readOnly")) || kl_at(mount, "subPathExpr")) return NULL;
    json_array_foreach(kl_at(job->spec, "volumes"), i, volume) {
        if (!kl_is_at(volume, "name", kl_text_at(mount, "name"))) continue;
        bool fit = json_object_size(volume) > 1; /* With only a name, it is an emptyDir. */
        for (size_t k = 0; k < KL_COUNT(unfit); k++) fit &= !json_object_get(volume, unfit[k]);
        const char *kind;
        const json_t *source;
        json_object_foreach((json_t *)volume, kind, source) fit &= !json_is_true(kl_at(source, "readOnly"));
        return fit ? volume : NULL;
    }
    return NULL;
}

/* Returns the mount path for a Paddle job's checkpoints, or NULL. All pods must see the workspace, so its
 * volume is the best. A hostPath is the last choice, since EDL's files also use one for a node's GPU
 * drivers. */
static const char *checkpoint_mount(const kl_training_job *job) {
    const char *best = NULL;
    int best_rank = 0;
    size_t i;
    const json_t *mount;
    json_array_foreach(kl_at(job->spec, "volumeMounts"), i, mount) {
        const json_t *volume = lasting_volume(job, mount);
        const char *path = kl_text_at(mount, "mountPath");
        if (!volume || *path != '/') continue;
        int rank = kl_at(volume, "hostPath") ? 1 : 2;
        if (is_within(kl_text_at(job->paddle, "workspace"), path)) rank = 3;
        if (rank <= best_rank) continue;
        best = path;
        best_rank = rank;
    }
    return best;
}

static kl_code check_paddle(const kl_training_job *job, kl_error *err) {
    static const char *const own[] = {"threads", "volume",   "out",         "from",         "replicas",
                                      "retries", "strategy", "master.args", "servers.args", "monitor"};
    for (size_t i = 0; i < KL_COUNT(own); i++)
        if (kl_at(job->spec, own[i]))
            return kl_fail(err, KL_EINVAL, 0, "spec.%s does not go with spec.paddle", own[i]);
    if (job->most_workers > job->min_workers && !job->fault_tolerant)
        return kl_fail(err, KL_EINVAL, 0,
                       "only a fault-tolerant Paddle job can have more trainers than its min");
    return KL_OK;
}

kl_code kl_training_job_check_volume(const kl_training_job *job, kl_error *err) {
    if (job->fault_tolerant && !checkpoint_mount(job))
        return kl_fail(err, KL_EINVAL, 0,
                       "a fault-tolerant job needs a volume for its checkpoints, or a lost pserver pod takes "
                       "the model with it: add to spec.volumes and spec.volumeMounts one that all pods share "
                       "and can write to, such as a persistentVolumeClaim");
    return KL_OK;
}

static kl_code read_sizes(kl_training_job *job, kl_error *err) {
    uint32_t count = kl_integer_or(job->spec, "workers.count", 0);
    /* Paddle's trainers are told their number, which is the minimum. */
    bool rigid = job->paddle && !job->fault_tolerant;
    job->min_workers = kl_integer_or(job->spec, "workers.min", rigid && count ? count : 1);
    uint32_t max = kl_integer_or(job->spec, "workers.max", job->min_workers);
    job->fewest_workers = count ? count : job->min_workers;
    job->most_workers = count ? count : max;
    job->replicas = kl_integer_or(job->spec, "replicas", 1);
    bool serverless = strstr(kl_text_at(job->spec, "strategy"), "allreduce");
    job->servers = serverless ? 0 : kl_integer_or(job->spec, "servers.count", job->replicas);
    job->retries = kl_integer_or(job->spec, "retries", DEFAULT_RETRIES);
    if (KL_MIN(max, job->most_workers) >= job->min_workers) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "spec.workers.%s is below spec.workers.min, which is %u",
                   max < job->min_workers ? "max" : "count", job->min_workers);
}

static kl_code check_templates(const kl_training_job *job, kl_error *err) {
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++)
        if (kl_template_check(kl_at(kl_role_spec(job, role), "template"),
                              kl_path_of("spec.%s.template", kl_role_field(role)).text,
                              kl_pod_role_name(role), err))
            return err->code;
    return KL_OK;
}

kl_code kl_training_job_read(const json_t *resource, kl_training_job *job, kl_error *err) {
    const json_t *spec = kl_at(resource, "spec");
    *job = (kl_training_job){.name = kl_name_of(resource),
                             .namespace = kl_text_at(resource, "metadata.namespace"),
                             .uid = kl_text_at(resource, "metadata.uid"),
                             .spec = spec,
                             .labels = kl_at(resource, "metadata.labels"),
                             .annotations = kl_at(resource, "metadata.annotations"),
                             .suspended = json_is_true(kl_at(spec, "suspend")),
                             .queued = *kl_label_of(resource, KL_QUEUE_LABEL),
                             .paddle = kl_at(spec, "paddle"),
                             .fault_tolerant = json_is_true(kl_at(spec, "paddle.faultTolerant"))};
    if (set_revision(resource, job, err) || check_name(job->name, err) || kl_schema_check(spec, err) ||
        read_sizes(job, err) || check_templates(job, err))
        return err->code;
    if (!!kl_at(spec, "train") + !!kl_at(spec, "command") + !!job->paddle != 1)
        return kl_fail(err, KL_EINVAL, 0,
                       "give one of spec.train (a built-in model) and spec.command (your own)");
    return job->paddle ? check_paddle(job, err) : check_own(job, err);
}

kl_code kl_training_job_recall(const json_t *record, json_t **resource, kl_training_job *job, kl_error *err) {
    const json_t *owner = json_array_get(kl_at(record, "metadata.ownerReferences"), 0);
    *resource =
        json_pack("{s{ss ss sO* ss} so*}", "metadata", "name", kl_label_of(record, KL_JOB_LABEL), "namespace",
                  kl_text_at(record, "metadata.namespace"), "labels", kl_at(record, "metadata.labels"), "uid",
                  kl_is_at(owner, "kind", "TrainingJob") ? kl_text_at(owner, "uid") : "", "spec",
                  json_loads(kl_text_at(record, "data.spec"), 0, NULL));
    if (kl_training_job_read(*resource, job, err))
        return kl_wrap(err, "the ConfigMap %s describes no job", kl_name_of(record));
    snprintf(job->revision, sizeof job->revision, "%s", kl_label_of(record, KL_REVISION_LABEL));
    return KL_OK;
}

void kl_training_job_make_unique(kl_training_job *job) {
    if (job->fault_tolerant) snprintf(job->revision, sizeof job->revision, "%016" PRIx64, kl_random_id());
}

kl_path kl_unique_name(const kl_training_job *job) {
    const char *id = *job->uid ? job->uid : job->revision;
    return kl_path_of("%s-%012" PRIx64, job->name, kl_hash(id, strlen(id), 0) >> 16);
}

const char *kl_pod_role_name(kl_pod_role role) {
    return (const char *[]){"master", "pserver", "worker", "monitor"}[role];
}

kl_path kl_workload_name(const kl_training_job *job, kl_pod_role role) {
    return kl_path_of("%s-%s", job->name,
                      job->paddle && role == KL_POD_WORKER ? "trainer" : kl_pod_role_name(role));
}

uint32_t kl_pods_wanted(const kl_training_job *job, kl_pod_role role, uint32_t workers) {
    switch (role) {
    case KL_POD_MASTER: return job->paddle ? job->fault_tolerant : KL_MIN(job->replicas, 2);
    case KL_POD_SERVER: return job->servers;
    case KL_POD_WORKER: return workers;
    default: return !job->paddle;
    }
}

const char *kl_role_field(kl_pod_role role) {
    return (const char *[]){"master", "servers", "workers", "monitor"}[role];
}

const json_t *kl_role_spec(const kl_training_job *job, kl_pod_role role) {
    return kl_at(job->spec, kl_role_field(role));
}

kl_path kl_training_job_out(const kl_training_job *job) {
    if (job->fault_tolerant && !checkpoint_mount(job)) return (kl_path){""};
    /* The dot keeps the folder out of a pattern by which the trainers name their data. */
    if (job->fault_tolerant)
        return kl_path_of("%s/.kilter-%s", checkpoint_mount(job), kl_unique_name(job).text);
    const char *out = kl_text_at(job->spec, "out");
    size_t length = strlen(out);
    /* Names are joined to this, and a bucket does not take two slashes for one. */
    while (kl_is_bucket_url(out) && length > strlen(KL_S3_SCHEME) && out[length - 1] == '/') length--;
    return *out ? kl_path_of("%.*s", (int)length, out) : kl_path_of(KL_DATA_MOUNT "/%s", job->name);
}
