#include "operator/job_client.h"

#include "base/hash.h"
#include "operator/manifests.h"
#include "operator/pod_diagnosis.h"
#include "operator/pod_output.h"
#include "operator/reconcile.h"
#include "operator/status.h"

enum { MOST_TRIES = 10, OPERATOR_PATIENCE_S = 5 };
enum { STALE_REPORT_S = 25 }; /* A monitor reports at least every ten seconds. */

static kl_kube_target job_target(const kl_job_client *remote) {
    return (kl_kube_target){KL_TRAINING_API, "trainingjobs", remote->namespace, remote->name,
                            .query = "fieldValidation=Strict"};
}

static kl_code get_resource(const kl_job_client *remote, json_t **resource, kl_error *err) {
    kl_kube_target target = job_target(remote);
    target.query = NULL;
    return kl_kube_call(remote->kube, KL_KUBE_GET, &target, NULL, resource, err);
}

static kl_code create(const kl_job_client *remote, const json_t *resource, kl_error *err) {
    kl_kube_target target = job_target(remote);
    target.name = NULL;
    if (!kl_kube_call(remote->kube, KL_KUBE_CREATE, &target, resource, NULL, err)) return KL_OK;
    if (err->code != KL_ENOTFOUND || kl_kube_last_cause(remote->kube) == KL_KUBE_NO_NAMESPACE)
        return err->code;
    return kl_fail(
        err, KL_ENOTFOUND, 0,
        "this cluster has no TrainingJob resource: install the chart in deploy/chart, or run the job "
        "with no operator: kilter submit --dry-run FILE | kubectl apply -f -");
}

static void add_texts(json_t *metadata, const char *key, json_t *texts) {
    if (!kl_at(metadata, key)) json_object_set_new(metadata, key, json_object());
    json_object_update(kl_at(metadata, key), texts);
}

/* A change must not stop a fault-tolerant Paddle job only for it to find no checkpoints that it can use. */
static kl_code check_resumable(const json_t *present, const json_t *resource, kl_error *err) {
    kl_training_job before, after;
    if (kl_training_job_read(present, &before, err) || !before.fault_tolerant) return KL_OK;
    if (!*kl_training_job_out(&before).text) return KL_OK;
    if (kl_training_job_read(resource, &after, err)) return err->code;
    after.uid = before.uid;
    kl_path folder = kl_training_job_out(&before);
    if (!after.fault_tolerant ||
        (after.servers == before.servers && !strcmp(kl_training_job_out(&after).text, folder.text)))
        return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "the job's checkpoints are those of %u pservers, in %s: keep that number and that volume, "
                   "or start afresh after kubectl delete tj %s",
                   before.servers, folder.text, before.name);
}

/* The pods would find that the folder holds a different job, and a job that succeeded would turn into one
 * that failed. */
static kl_code check_not_finished(const json_t *present, const json_t *resource, kl_error *err) {
    /* A script's length and data may come from its image or its environment too. */
    static const char *const deciding[] = {"train", "command", "threads", "from",
                                           "image", "env",     "envFrom", "workers.template.spec.containers"};
    kl_training_job before, after;
    if (!kl_is_at(present, "status.phase", "Succeeded") || kl_training_job_read(present, &before, err) ||
        before.paddle || kl_training_job_read(resource, &after, err))
        return KL_OK;
    kl_path folder = kl_training_job_out(&before);
    if (strcmp(kl_training_job_out(&after).text, folder.text) != 0) return KL_OK;
    for (size_t i = 0; i < KL_COUNT(deciding); i++) {
        const json_t *then = kl_at(before.spec, deciding[i]), *now = kl_at(after.spec, deciding[i]);
        if (then != now && !json_equal(then, now))
            return kl_fail(
                err, KL_EINVAL, 0,
                "the job %s is done, so its spec.%s cannot change. To go on from its model, give the "
                "new job another name or spec.out, and add `from: %s` to its spec, which is --from. To "
                "use its folder again as it is, first kubectl delete tj %s",
                before.name, deciding[i], folder.text, before.name);
    }
    return KL_OK;
}

static kl_code update(const kl_job_client *remote, const json_t *resource, json_t *present,
                      const char **outcome, kl_error *err) {
    if (kl_is_terminating(present))
        return kl_fail(err, KL_EUNAVAILABLE, 0, "the job %s is still being deleted: try again", remote->name);
    if (check_resumable(present, resource, err) || check_not_finished(present, resource, err))
        return err->code;
    json_t *metadata = kl_at(present, "metadata"), *stored;
    kl_training_job before, after;
    kl_training_job_read(present, &before, err);
    add_texts(metadata, "labels", kl_at(resource, "metadata.labels"));
    add_texts(metadata, "annotations", kl_at(resource, "metadata.annotations"));
    if (kl_is_at(present, "status.phase", "Failed"))
        json_object_set_new(kl_at(metadata, "annotations"), KL_ATTEMPT_ANNOTATION,
                            kl_json_id(kl_random_id()));
    json_object_set(present, "spec", kl_at(resource, "spec"));
    kl_kube_target target = job_target(remote);
    if (kl_kube_call(remote->kube, KL_KUBE_UPDATE, &target, present, &stored, err)) return err->code;
    kl_training_job_read(stored, &after, err);
    *outcome = strcmp(before.revision, after.revision) != 0                                      ? "restarted"
               : json_equal(kl_at(stored, "metadata.generation"), kl_at(metadata, "generation")) ? "unchanged"
                                                                                                 : "updated";
    json_decref(stored);
    return KL_OK;
}

kl_code kl_job_client_submit(const kl_job_client *remote, const json_t *resource, const char **outcome,
                             kl_error *err) {
    kl_code rc = KL_ECONFLICT; /* A conflict happens when the operator writes the status in between. */
    for (int tries = 0; rc == KL_ECONFLICT && tries < MOST_TRIES; tries++) {
        json_t *present;
        *outcome = "created";
        rc = get_resource(remote, &present, err);
        if (rc == KL_ENOTFOUND)
            rc = create(remote, resource, err);
        else if (!rc)
            rc = update(remote, resource, present, outcome, err);
        json_decref(present);
    }
    return rc;
}

/* This is a job as it was just read from the cluster. */
typedef struct {
    json_t *resource; /* This is the TrainingJob, or one rebuilt from the job's record. */
    kl_training_job job;
    kl_observed observed;
    json_t *status;
} job_snapshot;

static void free_snapshot(job_snapshot *seen) {
    json_decref(seen->resource);
    json_decref(seen->status);
    kl_observed_free(&seen->observed);
}

static kl_code list_items(const kl_job_client *remote, const kl_kube_target *target, json_t **items,
                          kl_error *err) {
    json_t *list;
    if (kl_kube_list(remote->kube, target, &list, err)) return err->code;
    *items = json_incref(kl_at(list, "items"));
    json_decref(list);
    return KL_OK;
}

static kl_code list_pods(const kl_job_client *remote, json_t **pods, kl_error *err) {
    kl_path labels = kl_path_of(KL_JOB_LABEL "=%s", remote->name);
    return list_items(remote, &(kl_kube_target){"v1", "pods", remote->namespace, .labels = labels.text}, pods,
                      err);
}

/* Computes the status from the job's objects, as the operator would. There may be no operator, or it may be
 * behind. */
static kl_code compute_status(const kl_job_client *remote, job_snapshot *seen, kl_error *err) {
    kl_observed *observed = &seen->observed;
    if (kl_observed_fetch_workloads(remote->kube, &seen->job, observed, err) ||
        list_pods(remote, &observed->pods, err))
        return err->code;
    /* Events only add detail, and not everybody may read them. */
    list_items(remote, &(kl_kube_target){"v1", "events", remote->namespace, .fields = "type=Warning"},
               &observed->events, err);
    seen->status = kl_training_status(&seen->job, observed, kl_wall_s());
    return KL_OK;
}

static int64_t written_s(const json_t *resource) {
    int64_t last_s = kl_seconds_at(resource, "metadata.creationTimestamp");
    size_t i;
    const json_t *write;
    json_array_foreach(kl_at(resource, "metadata.managedFields"), i, write) {
        last_s = KL_MAX(last_s, kl_seconds_at(write, "time"));
    }
    return last_s;
}

static kl_code choose_status(const kl_job_client *remote, job_snapshot *seen, kl_error *err) {
    const json_t *status = kl_at(seen->resource, "status");
    kl_code invalid = kl_training_job_read(seen->resource, &seen->job, err);
    bool noticed = kl_is_at(status, "revision", seen->job.revision),
         made = !invalid && kl_is_current(&seen->job, seen->observed.record);
    /* Only the operator knows why it could not create the job's objects, so its status is used then.
     * Otherwise the status is computed here, since the operator may be down. */
    if (noticed && (!made || kl_has_ended(status) || kl_is_at(status, "reason", "NameTaken") ||
                    kl_is_at(status, "reason", "Refused")))
        seen->status = json_deep_copy(status);
    else if (made)
        return compute_status(remote, seen, err);
    else if (kl_wall_s() - written_s(seen->resource) < OPERATOR_PATIENCE_S)
        seen->status = kl_training_status_of(&seen->job, "Pending", "", "", kl_wall_s());
    else
        seen->status = kl_training_status_of(
            &seen->job, "Pending", "NoOperator",
            "no operator has taken up the job yet: see whether one runs, with kubectl get "
            "pods -A -l app.kubernetes.io/name=kilter-operator",
            kl_wall_s());
    return KL_OK;
}

static kl_code read_job(const kl_job_client *remote, job_snapshot *seen, kl_error *err) {
    kl_path name = kl_record_name(remote->name);
    json_t **record = &seen->observed.record;
    kl_code rc = kl_kube_call(remote->kube, KL_KUBE_GET,
                              &(kl_kube_target){"v1", "configmaps", remote->namespace, .name = name.text},
                              NULL, record, err);
    if (rc && rc != KL_ENOTFOUND) return rc;
    if (*kl_label_of(*record, KL_JOB_LABEL) && !kl_at(*record, "metadata.ownerReferences"))
        return kl_training_job_recall(*record, &seen->resource, &seen->job, err)
                   ? err->code
                   : compute_status(remote, seen, err);
    rc = get_resource(remote, &seen->resource, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0,
                       "there is no job %s in the namespace %s: name another as k8s://NAMESPACE/NAME",
                       remote->name, remote->namespace);
    return rc ? rc : choose_status(remote, seen, err);
}

/* Borrows a master's pod whose container runs, or returns NULL. */
static const json_t *running_master(const job_snapshot *seen) {
    size_t i;
    const json_t *pod;
    json_array_foreach(seen->observed.pods, i, pod) {
        if (kl_role_of(pod) == KL_POD_MASTER && kl_is_current(&seen->job, pod) && !kl_is_terminating(pod) &&
            kl_at(kl_main_container(pod), "state.running"))
            return pod;
    }
    return NULL;
}

/* A monitor may report before its node says that it runs, so this goes by the pod and not its container. */
static bool is_reporter_there(const job_snapshot *seen, int64_t reported_s) {
    size_t i;
    const json_t *pod;
    json_array_foreach(seen->observed.pods, i, pod) {
        if (kl_role_of(pod) == KL_POD_MONITOR && kl_at(pod, "spec.nodeName") && !kl_is_terminating(pod) &&
            !kl_pod_has_ended(pod) && kl_seconds_at(pod, "metadata.creationTimestamp") <= reported_s)
            return true;
    }
    return false;
}

/* Says how old the report is. If nobody keeps it up to date, this removes what held only at the time. */
static void date_report(const job_snapshot *seen, json_t *status) {
    static const char *const passing[] = {"samples_per_second", "seconds_left", "stalled_seconds",
                                          "waiting_for", "advice"};
    if (!kl_at(status, "reported_at")) return;
    int64_t age_s = KL_MAX(kl_wall_s() - kl_integer_at(status, "reported_at"), 0);
    json_object_set_new(status, "report_age_seconds", json_integer(age_s));
    if (age_s <= STALE_REPORT_S && is_reporter_there(seen, kl_integer_at(status, "reported_at"))) return;
    for (size_t i = 0; i < KL_COUNT(passing); i++) json_object_del(status, passing[i]);
    json_object_set_new(status, "processes", json_array());
    if (!kl_is_at(status, "state", "pending")) json_object_set_new(status, "state", json_string("unknown"));
}

static json_t *describe(const job_snapshot *seen) {
    json_t *status = kl_observed_recorded(&seen->job, &seen->observed, "report");
    if (!status) status = json_object();
    json_object_update_missing_new(status,
                                   json_pack("{si si s[]}", "step", 0, "total_steps", 0, "processes"));
    const char *phase = kl_text_at(seen->status, "phase");
    const char *state = !strcmp(phase, "Succeeded")           ? "done"
                        : !strcmp(phase, "Failed")            ? "failed"
                        : !strcmp(phase, "Pending")           ? "pending"
                        : kl_is_at(status, "state", "paused") ? "paused"
                                                              : "running";
    json_object_set_new(status, "state", json_string(state));
    json_object_set(status, "kubernetes", seen->status);
    json_object_set_new(status, "url", json_null()); /* The master's URL is of no use outside the cluster. */
    json_object_del(status, "error");
    if (!kl_has_ended(seen->status)) {
        date_report(seen, status);
        return status;
    }
    json_object_del(status, "waiting_for");
    json_object_set_new(status, "processes", json_array());
    if (!strcmp(phase, "Failed")) json_object_set(status, "error", kl_at(seen->status, "message"));
    return status;
}

kl_code kl_job_client_status(const kl_job_client *remote, json_t **out, kl_error *err) {
    job_snapshot seen = {0};
    kl_code rc = read_job(remote, &seen, err);
    *out = rc ? NULL : describe(&seen);
    free_snapshot(&seen);
    return rc || *out ? rc : kl_fail_memory(err);
}

static void add_output(json_t *all, const char *pod, const char *role, const char *key, const char *text) {
    json_object_set_new(all, pod, json_pack("{ss so}", "role", role, key, kl_json_text(text)));
}

/* A saved pod's name is that of its workload, a dash and more. */
static void add_saved_output(const kl_training_job *job, json_t *saved, const char *wanted, json_t *all) {
    const char *pod;
    const json_t *text;
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) {
        kl_path workload = kl_workload_name(job, role);
        if (wanted && strcmp(wanted, kl_pod_role_name(role)) != 0) continue;
        json_object_foreach(saved, pod, text) {
            if (json_is_string(text) && !strncmp(pod, workload.text, strlen(workload.text)))
                add_output(all, pod, kl_pod_role_name(role), "output", json_string_value(text));
        }
    }
}

kl_code kl_job_client_output(const kl_job_client *remote, const char *role, uint32_t lines, json_t **out,
                             kl_error *err) {
    job_snapshot seen = {0};
    json_t *saved = NULL, *pod;
    kl_path name = kl_output_name(remote->name);
    *out = json_object();
    kl_code rc = read_job(remote, &seen, err);
    if (!rc && !seen.observed.pods) rc = list_pods(remote, &seen.observed.pods, err);
    if (!rc &&
        kl_kube_call(remote->kube, KL_KUBE_GET,
                     &(kl_kube_target){"v1", "configmaps", remote->namespace, .name = name.text}, NULL,
                     &saved, err) &&
        err->code != KL_ENOTFOUND)
        rc = err->code;
    add_saved_output(&seen.job, kl_at(saved, "data"), role, *out);
    size_t i;
    json_array_foreach(seen.observed.pods, i, pod) {
        const char *its_role = kl_label_of(pod, KL_ROLE_LABEL);
        if (rc || (role && strcmp(role, its_role) != 0)) continue;
        kl_buf output = {0};
        kl_error failure;
        kl_code got = kl_pod_output_read(remote->kube, pod, lines, &output, &failure);
        if (!got && output.size)
            json_object_set_new(
                *out, kl_name_of(pod),
                json_pack("{ss so}", "role", its_role, "output", kl_pod_output_text(&output, SIZE_MAX)));
        else if (got && got != KL_ENOTFOUND && !json_object_get(*out, kl_name_of(pod)))
            add_output(*out, kl_name_of(pod), its_role, "error", failure.text);
        kl_buf_free(&output);
    }
    json_decref(saved);
    free_snapshot(&seen);
    return rc;
}

kl_code kl_job_client_master(const kl_job_client *remote, kl_path *pod, kl_error *err) {
    job_snapshot seen = {0};
    kl_code rc = read_job(remote, &seen, err);
    const json_t *master = running_master(&seen);
    if (!rc && seen.job.paddle) rc = kl_fail(err, KL_EINVAL, 0, "a Paddle job has no live page");
    if (!rc && !master)
        rc = kl_fail(err, KL_EFAILED, 0,
                     "the job has no master running (%s): kilter report shows a job's folder",
                     kl_training_status_line(seen.status).text);
    *pod = kl_path_of("%s", kl_name_of(master));
    free_snapshot(&seen);
    return rc;
}

static kl_code resize(const kl_job_client *remote, job_snapshot *seen, json_t *counts, kl_error *err) {
    if (kl_has_ended(seen->status))
        return kl_fail(err, KL_EFAILED, 0, "the job %s has ended: %s", remote->name,
                       kl_text_at(seen->status, "phase"));
    kl_training_job job;
    json_object_update_recursive(kl_at(seen->resource, "spec"), counts);
    if (kl_training_job_read(seen->resource, &job, err)) return err->code;
    if (job.paddle && (job.servers != seen->job.servers || job.min_workers != seen->job.min_workers))
        return kl_fail(err, KL_EINVAL, 0,
                       "of a Paddle job, only fault-tolerant trainers can change in number");
    if (*job.uid) {
        kl_kube_target target = job_target(remote);
        json_t *patch = json_pack("{sO}", "spec", counts);
        kl_code rc = kl_kube_call(remote->kube, KL_KUBE_MERGE_PATCH, &target, patch, NULL, err);
        json_decref(patch);
        return rc;
    }
    kl_object_writes changes = {0};
    memcpy(job.revision, seen->job.revision, sizeof job.revision);
    kl_plan_changes(&job, &seen->observed, seen->status, job.most_workers, &changes);
    return kl_object_writes_make(remote->kube, &job, &changes, err);
}

kl_code kl_job_client_scale(const kl_job_client *remote, uint32_t workers, uint32_t servers, kl_error *err) {
    job_snapshot seen = {0};
    json_t *counts = json_pack("{so* so*}", "workers", workers ? json_pack("{si}", "count", workers) : NULL,
                               "servers", servers ? json_pack("{si}", "count", servers) : NULL);
    kl_code rc = read_job(remote, &seen, err);
    if (!rc) rc = resize(remote, &seen, counts, err);
    json_decref(counts);
    free_snapshot(&seen);
    return rc;
}
