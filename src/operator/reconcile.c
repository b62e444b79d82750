#include "operator/reconcile.h"

#include <stdlib.h>

#include "operator/manifests.h"
#include "operator/pod_diagnosis.h"
#include "operator/status.h"

#define JOB_FINALIZER "batch.kubernetes.io/job-tracking"

static const struct {
    const char *kind, *api, *resource;
} kinds[] = {
    {"ConfigMap", "v1", "configmaps"},
    {"Secret", "v1", "secrets"},
    {"ServiceAccount", "v1", "serviceaccounts"},
    {"Role", "rbac.authorization.k8s.io/v1", "roles"},
    {"RoleBinding", "rbac.authorization.k8s.io/v1", "rolebindings"},
    {"Lease", "coordination.k8s.io/v1", "leases"},
    {"PodDisruptionBudget", "policy/v1", "poddisruptionbudgets"},
    {"Pod", "v1", "pods"},
    {"ReplicaSet", "apps/v1", "replicasets"},
    {"Job", "batch/v1", "jobs"},
};

/* Takes `body`. */
static void add(kl_object_writes *changes, kl_kube_verb verb, const char *kind, const json_t *object,
                const char *subresource, json_t *body) {
    size_t k = 0;
    while (k + 1 < KL_COUNT(kinds) && strcmp(kinds[k].kind, kind) != 0) k++;
    kl_object_write change = {
        verb, kinds[k].api, kinds[k].resource, subresource, kl_path_of("%s", kl_name_of(object)), body};
    if (body && kl_list_push(&changes->list, change)) return;
    json_decref(body);
    changes->failed = true;
}

static const char *kind_of(kl_pod_role role) { return role >= KL_POD_WORKER ? "Job" : "ReplicaSet"; }

static bool is_own(const kl_training_job *job, const json_t *object) {
    return !strcmp(kl_label_of(object, KL_JOB_LABEL), job->name) &&
           kl_is_at(json_array_get(kl_at(object, "metadata.ownerReferences"), 0), "uid", job->uid);
}

/* Takes `spec`. The uid keeps the patch from hitting a later object of the same name. */
static void patch_workload(kl_object_writes *changes, const kl_observed *observed, kl_pod_role role,
                           json_t *spec) {
    const json_t *workload = observed->workloads[role];
    add(changes, KL_KUBE_MERGE_PATCH, kind_of(role), workload, role >= KL_POD_WORKER ? NULL : "scale",
        json_pack("{s{ss} so}", "metadata", "uid", kl_text_at(workload, "metadata.uid"), "spec", spec));
}

static void remove_workloads(const kl_training_job *job, const kl_observed *observed, bool all,
                             kl_object_writes *changes) {
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) {
        const json_t *workload = observed->workloads[role];
        bool is_wanted = kl_is_current(job, workload) && !all;
        if (is_own(job, workload) && !is_wanted && !kl_is_terminating(workload))
            add(changes, KL_KUBE_DELETE, kind_of(role), workload, NULL,
                json_pack("{ss s{ss}}", "propagationPolicy", "Background", "preconditions", "uid",
                          kl_text_at(workload, "metadata.uid")));
    }
}

void kl_plan_clearing(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes) {
    remove_workloads(job, observed, false, changes);
}

void kl_plan_recording(const kl_observed *observed, const char *key, const json_t *value,
                       kl_object_writes *changes) {
    char *text = json_dumps(value, JSON_COMPACT | JSON_REAL_PRECISION(10));
    add(changes, KL_KUBE_MERGE_PATCH, "ConfigMap", observed->record, NULL,
        json_pack("{s{ss} s{ss}}", "metadata", "resourceVersion",
                  kl_text_at(observed->record, "metadata.resourceVersion"), "data", key, text));
    free(text);
}

static bool is_running(const kl_training_job *job, const json_t *batch_job) {
    return kl_is_current(job, batch_job) && !json_is_true(kl_at(batch_job, "spec.suspend")) &&
           !kl_condition_of(batch_job, "Complete", "True") && !kl_condition_of(batch_job, "Failed", "True");
}

static bool has_model(const kl_training_job *job, const kl_observed *observed) {
    json_t *report = kl_observed_recorded(job, observed, "report");
    bool done = kl_is_at(report, "state", "done");
    json_decref(report);
    return done;
}

static bool awaits_replacement(const kl_observed *observed) {
    size_t i;
    const json_t *pod;
    json_array_foreach(observed->pods, i, pod) {
        if (kl_role_of(pod) == KL_POD_WORKER && kl_at(pod, "metadata.finalizers") &&
            (kl_is_terminating(pod) || kl_is_at(pod, "status.phase", "Failed")))
            return true;
    }
    return false;
}

static bool is_tracked(const json_t *pod) {
    size_t i;
    const json_t *finalizer;
    json_array_foreach(kl_at(pod, "metadata.finalizers"), i, finalizer) {
        if (json_is_string(finalizer) && !strcmp(json_string_value(finalizer), JOB_FINALIZER)) return true;
    }
    return false;
}

/* A pod ends by itself a moment after its only container does, so only one with a sidecar needs help. */
static bool outlives_its_container(const json_t *pod) {
    return kl_at(kl_main_container(pod), "state.terminated") && !kl_pod_has_ended(pod) &&
           !kl_is_terminating(pod) && json_array_size(kl_at(pod, "status.containerStatuses")) > 1;
}

/* A Job takes a lost pod for a failure, and waits ten seconds, and then twice as long each time, before it
 * replaces it. It overlooks a pod that lacks its finalizer. A pod that crashed keeps the delay. */
void kl_plan_replacing(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes) {
    if (job->paddle && !job->fault_tolerant) return;
    size_t i;
    const json_t *pod;
    json_array_foreach(observed->pods, i, pod) {
        if (!kl_is_current(job, pod) || !is_tracked(pod) || kl_is_at(pod, "status.phase", "Succeeded"))
            continue;
        if (kl_is_terminating(pod) || (kl_pod_has_ended(pod) && kl_pod_was_disrupted(pod))) {
            add(changes, KL_KUBE_STRATEGIC_PATCH, "Pod", pod, NULL,
                json_pack("{s{s[s]}}", "metadata", "$deleteFromPrimitiveList/finalizers", JOB_FINALIZER));
            changes->replaced_pods++;
        } else if (outlives_its_container(pod) && !kl_pod_has_succeeded(pod) &&
                   kl_integer_at(pod, "spec.activeDeadlineSeconds") != 1) {
            add(changes, KL_KUBE_MERGE_PATCH, "Pod", pod, NULL,
                json_pack("{s{si}}", "spec", "activeDeadlineSeconds", 1));
        }
    }
}

void kl_plan_servers(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes) {
    if (!kl_is_current(job, observed->workloads[KL_POD_WORKER]) || has_model(job, observed)) return;
    for (kl_pod_role role = KL_POD_MASTER; role <= KL_POD_SERVER; role++) {
        const json_t *workload = observed->workloads[role];
        uint32_t wanted = kl_is_held(job, observed) ? 0 : kl_pods_wanted(job, role, 0);
        if (kl_is_current(job, workload) && kl_integer_at(workload, "spec.replicas") != wanted)
            patch_workload(changes, observed, role, json_pack("{si}", "replicas", wanted));
    }
}

/* Both failing a Job and suspending it remove the pods that run or wait, and keep those that have ended.
 * Kueue would resume a Job that it has admitted, and frees its quota only once it has ended. */
static void stop_job(const kl_training_job *job, const kl_observed *observed, kl_pod_role role,
                     bool must_fail, kl_object_writes *changes) {
    if (kl_at(observed->workloads[role], "spec.activeDeadlineSeconds")) return;
    patch_workload(changes, observed, role,
                   must_fail || job->queued ? json_pack("{si}", "activeDeadlineSeconds", 1)
                                            : json_pack("{sb}", "suspend", true));
    changes->stops_pods = true;
}

static uint32_t count_pods(const kl_training_job *job, const kl_observed *observed, kl_pod_role role,
                           bool (*counts)(const json_t *pod)) {
    uint32_t count = 0;
    size_t i;
    const json_t *pod;
    json_array_foreach(observed->pods, i, pod) {
        count += kl_role_of(pod) == role && kl_is_current(job, pod) && counts(pod);
    }
    return count;
}

static bool is_complete(const json_t *pod) { return kl_is_at(pod, "status.phase", "Succeeded"); }

void kl_plan_abandoning(const kl_observed *observed, kl_object_writes *changes) {
    const json_t *workers = observed->workloads[KL_POD_WORKER];
    if (workers && !kl_at(workers, "spec.activeDeadlineSeconds"))
        patch_workload(changes, observed, KL_POD_WORKER, json_pack("{si}", "activeDeadlineSeconds", 1));
}

void kl_plan_termination(const kl_training_job *job, const kl_observed *observed, const json_t *status,
                         kl_object_writes *changes) {
    bool ended = kl_has_ended(status);
    if (ended && kl_is_current(job, observed->record) && !kl_at(observed->record, "data.outcome"))
        kl_plan_recording(observed, "outcome", status, changes);
    /* Masters and servers have no more work once the model is written, and a ReplicaSet never ends. */
    for (kl_pod_role role = KL_POD_MASTER; role <= KL_POD_SERVER; role++) {
        if (!kl_is_current(job, observed->workloads[role]) ||
            !kl_integer_at(observed->workloads[role], "spec.replicas") ||
            !(ended || has_model(job, observed)))
            continue;
        patch_workload(changes, observed, role, json_pack("{si}", "replicas", 0));
        changes->stops_pods = true;
    }
    /* A Job whose pods have all succeeded is about to complete by itself. */
    if (ended && is_running(job, observed->workloads[KL_POD_WORKER]) &&
        count_pods(job, observed, KL_POD_WORKER, is_complete) < kl_observed_workers(job, observed))
        stop_job(job, observed, KL_POD_WORKER,
                 kl_is_at(status, "phase", "Failed") || awaits_replacement(observed), changes);
    if (ended && is_running(job, observed->workloads[KL_POD_MONITOR]) &&
        count_pods(job, observed, KL_POD_MONITOR, outlives_its_container))
        stop_job(job, observed, KL_POD_MONITOR, kl_is_at(status, "phase", "Failed"), changes);
    /* The monitor's Job must fail if the job did, so its pod gets no more retries. */
    const json_t *monitor = observed->workloads[KL_POD_MONITOR];
    if (kl_is_at(status, "phase", "Failed") && is_running(job, monitor) &&
        kl_integer_at(monitor, "spec.backoffLimit"))
        patch_workload(changes, observed, KL_POD_MONITOR, json_pack("{si}", "backoffLimit", 0));
}

static bool is_whole(const kl_training_job *job, const kl_observed *observed) {
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++)
        if (kl_pods_wanted(job, role, 1) && !kl_is_current(job, observed->workloads[role])) return false;
    return kl_is_current(job, observed->record);
}

kl_code kl_check_startable(const kl_training_job *job, const kl_observed *observed, kl_error *err) {
    return kl_is_current(job, observed->record) ? KL_OK : kl_training_job_check_volume(job, err);
}

static void plan_creation(const kl_training_job *job, uint32_t workers, kl_object_writes *changes) {
    json_t *manifests = kl_manifests(job, workers), *object;
    size_t i;
    changes->failed |= !manifests;
    json_array_foreach(manifests, i, object) {
        add(changes, KL_KUBE_CREATE, kl_text_at(object, "kind"), object, NULL, json_incref(object));
    }
    json_decref(manifests);
}

static void plan_sizes(const kl_training_job *job, const kl_observed *observed, uint32_t workers,
                       kl_object_writes *changes) {
    /* The monitor reads this to tell the master how many servers to use. */
    json_t *spec = kl_record_spec(job);
    if (!json_equal(spec, kl_at(observed->record, "data.spec")))
        add(changes, KL_KUBE_MERGE_PATCH, "ConfigMap", observed->record, NULL,
            json_pack("{s{sO}}", "data", "spec", spec));
    json_decref(spec);
    kl_plan_servers(job, observed, changes);
    if (has_model(job, observed) || (job->queued && job->fewest_workers < job->most_workers)) return;
    const json_t *batch_job = observed->workloads[KL_POD_WORKER];
    if (is_running(job, batch_job) && kl_observed_workers(job, observed) != workers)
        patch_workload(changes, observed, KL_POD_WORKER,
                       json_pack("{si so*}", "parallelism", workers, "completions",
                                 kl_at(batch_job, "spec.completions") ? json_integer(workers) : NULL));
}

void kl_plan_changes(const kl_training_job *job, const kl_observed *observed, const json_t *status,
                     uint32_t workers, kl_object_writes *changes) {
    /* The operator suspends a job by removing its workloads, since a queue would resume a suspended Job. */
    bool is_removed = job->suspended && *job->uid && !kl_has_ended(status);
    remove_workloads(job, observed, is_removed, changes);
    if (is_removed) return;
    kl_plan_termination(job, observed, status, changes);
    if (kl_has_ended(status)) return;
    if (is_whole(job, observed))
        plan_sizes(job, observed, workers, changes);
    else if (!changes->list.count)
        plan_creation(job, workers, changes);
    kl_plan_replacing(job, observed, changes);
}

/* A job with another folder is another job, and its master would find the store's name taken. */
static void empty_store_of_other_folder(const json_t *present, json_t *manifest) {
    const char *folder = kl_annotation_of(present, KL_FOLDER_ANNOTATION), *key;
    const json_t *value;
    if (!strcmp(folder, kl_annotation_of(manifest, KL_FOLDER_ANNOTATION))) return;
    json_object_foreach(kl_at(present, "metadata.annotations"), key, value) {
        if (strstr(key, "kilter.dev/") && strcmp(key, KL_FOLDER_ANNOTATION) != 0)
            json_object_set_new(kl_at(manifest, "metadata.annotations"), key, json_null());
    }
}

static kl_code renew(kl_kube *kube, const kl_kube_target *target, const json_t *present, json_t *manifest,
                     kl_error *err) {
    if (kl_at(manifest, "spec.template"))
        return kl_fail(err, KL_EAGAIN, 0, "%s of an earlier revision is still there", target->name);
    if (kl_is_at(manifest, "kind", "Lease")) empty_store_of_other_folder(present, manifest);
    if (kl_at(manifest, "data"))
        json_object_update_new(kl_at(manifest, "data"), json_pack("{sn sn}", "report", "outcome"));
    else if (kl_is_at(manifest, "kind", "ConfigMap"))
        json_object_set_new(manifest, "data", json_null());
    return kl_kube_call(kube, KL_KUBE_MERGE_PATCH, target, manifest, NULL, err);
}

static kl_code ensure(kl_kube *kube, const kl_training_job *job, const kl_kube_target *target,
                      json_t *manifest, kl_error *err) {
    kl_kube_target collection = *target;
    collection.name = NULL;
    collection.query = "fieldValidation=Strict";
    kl_code rc = kl_kube_call(kube, KL_KUBE_CREATE, &collection, manifest, NULL, err);
    if (rc == KL_EINVAL && (kl_kube_status(kube) == 400 || kl_kube_status(kube) == 422))
        return err->code = KL_EDATA;
    if (rc != KL_ECONFLICT) return rc;
    /* The operator may not read Secrets. This one's name comes from the job's uid, so it is the job's own. */
    if (kl_is_at(manifest, "kind", "Secret")) return KL_OK;
    json_t *present;
    if (kl_kube_call(kube, KL_KUBE_GET, target, NULL, &present, err)) return err->code;
    if (!is_own(job, present))
        rc = kl_fail(err, KL_ECONFLICT, 0,
                     "the %s %s is not this job's: delete it, or give the job another name",
                     kl_text_at(manifest, "kind"), target->name);
    else
        rc = kl_is_current(job, present) ? KL_OK : renew(kube, target, present, manifest, err);
    json_decref(present);
    return rc;
}

static kl_code make(kl_kube *kube, const kl_training_job *job, const kl_object_write *change, kl_error *err) {
    kl_kube_target target = {.api = change->api,
                             .resource = change->resource,
                             .namespace = job->namespace,
                             .name = change->name.text,
                             .subresource = change->subresource};
    if (change->verb == KL_KUBE_CREATE) return ensure(kube, job, &target, change->body, err);
    kl_code rc = kl_kube_call(kube, change->verb, &target, change->body, NULL, err);
    if (rc == KL_ENOTFOUND && !strcmp(change->resource, "pods")) return KL_OK;
    return rc == KL_ECONFLICT || rc == KL_ENOTFOUND ? err->code = KL_EAGAIN : rc;
}

kl_code kl_object_writes_make(kl_kube *kube, const kl_training_job *job, kl_object_writes *changes,
                              kl_error *err) {
    kl_code rc = changes->failed ? kl_fail_memory(err) : KL_OK;
    for (size_t i = 0; !rc && i < changes->list.count; i++) rc = make(kube, job, &changes->list.at[i], err);
    kl_object_writes_free(changes);
    return rc;
}

void kl_object_writes_free(kl_object_writes *changes) {
    for (size_t i = 0; i < changes->list.count; i++) json_decref(changes->list.at[i].body);
    free(changes->list.at);
    *changes = (kl_object_writes){0};
}
