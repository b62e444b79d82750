#include "operator/controller.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/printable.h"
#include "operator/informer_set.h"
#include "operator/manifests.h"
#include "operator/pod_output.h"
#include "operator/reconcile.h"
#include "operator/status.h"
#include "operator/worker_allocation.h"

enum { JOBS, RECORDS, REPLICA_SETS, BATCH_JOBS, PODS, EVENTS, NODES, SOURCES };
enum { LOOK_MS = 1000, REST_MS = 200, RETRY_MS = 3000 };
enum { LEAST_TTL_S = 5 }; /* `kilter submit --wait` must get to see how the job ended. */

typedef struct {
    kl_kube *kube;
    const kl_controller_options *options;
    kl_informer_set view;
    /* By job uid, this has the reason and message of the last write that failed, and when to retry. */
    json_t *failures;
} controller;

static kl_path key_of(const json_t *object, const char *name) {
    return kl_path_of("%s/%s", kl_text_at(object, "metadata.namespace"), name);
}

static void keep(json_t **field, json_t *object) {
    json_decref(*field);
    *field = json_incref(object);
}

/* Sorts the cluster's objects by job. `indexes` maps each job's namespace and name to its index. The uid of
 * each object is added to it, so that events can be sorted too. */
static void group_by_job(const kl_informer_set *view, kl_elastic_job *entries, json_t *indexes) {
    size_t i;
    json_t *object;
    for (int source = RECORDS; source <= PODS; source++) {
        json_array_foreach(view->items[source], i, object) {
            json_t *index = json_object_get(indexes, key_of(object, kl_label_of(object, KL_JOB_LABEL)).text);
            if (!index) continue;
            json_object_set(indexes, kl_text_at(object, "metadata.uid"), index);
            kl_observed *observed = &entries[json_integer_value(index)].observed;
            if (source == RECORDS &&
                !strcmp(kl_name_of(object), kl_record_name(kl_label_of(object, KL_JOB_LABEL)).text))
                keep(&observed->record, object);
            else if (source == PODS)
                json_array_append(observed->pods, object);
            else if (kl_role_of(object) < KL_POD_ROLES)
                keep(&observed->workloads[kl_role_of(object)], object);
        }
    }
    json_array_foreach(view->items[EVENTS], i, object) {
        const json_t *index = json_object_get(indexes, kl_text_at(object, "involvedObject.uid"));
        if (index) json_array_append(entries[json_integer_value(index)].observed.events, object);
    }
}

static void compute_status(kl_elastic_job *entry, const json_t *resource) {
    kl_error err;
    kl_code rc = kl_training_job_read(resource, &entry->job, &err);
    if (!rc) rc = kl_check_startable(&entry->job, &entry->observed, &err);
    const json_t *last = kl_at(resource, "status");
    entry->valid = !rc && !kl_is_terminating(resource);
    entry->created_s = kl_seconds_at(resource, "metadata.creationTimestamp");
    if (kl_has_ended(last) && kl_is_at(last, "revision", entry->job.revision))
        entry->status = json_deep_copy(last);
    else if (rc == KL_EINVAL)
        entry->status = kl_training_status_of(&entry->job, "Failed", "InvalidSpec", err.text, kl_wall_s());
    else if (!rc)
        entry->status = kl_training_status(&entry->job, &entry->observed, kl_wall_s());
    entry->workers = entry->job.most_workers;
}

static bool differs(const json_t *a, const json_t *b, const char *path) {
    return !kl_is_at(a, path, kl_text_at(b, path));
}

/* Tells `kubectl describe` and `kubectl events` of a new phase or reason. */
static void post_event(controller *c, const kl_training_job *job, const json_t *status) {
    const char *phase = kl_text_at(status, "phase"), *reason = kl_text_at(status, "reason");
    bool is_normal = !*reason || strstr(" Finishing Queued Suspended ", kl_path_of(" %s ", reason).text);
    int64_t now_s = kl_wall_s();
    json_t *event =
        json_pack("{s{so} s{ss ss ss ss ss} ss ss so s{ss} so so si}", "metadata", "name",
                  json_sprintf("%s.%016llx", job->name, (unsigned long long)kl_random_id()), "involvedObject",
                  "apiVersion", KL_TRAINING_API, "kind", "TrainingJob", "namespace", job->namespace, "name",
                  job->name, "uid", job->uid, "type", is_normal ? "Normal" : "Warning", "reason",
                  *reason ? reason : phase, "message", kl_json_text(kl_training_status_line(status).text),
                  "source", "component", "kilter-operator", "firstTimestamp", kl_time_text(now_s),
                  "lastTimestamp", kl_time_text(now_s), "count", 1);
    kl_error err;
    if (event &&
        kl_kube_call(c->kube, KL_KUBE_CREATE, &(kl_kube_target){"v1", "events", .namespace = job->namespace},
                     event, NULL, &err))
        kl_logf(c->options->log, "%s", err.text);
    json_decref(event);
}

/* Deletes a job whose time to live is over, unless it has changed since it was observed. Its objects go with
 * it, and its folder stays. */
static void expire(controller *c, const kl_training_job *job, const json_t *resource) {
    const json_t *status = kl_at(resource, "status"), *ttl = kl_at(resource, "spec.ttlSecondsAfterFinished");
    if (!ttl || !kl_has_ended(status) || !kl_is_at(status, "revision", job->revision) ||
        kl_wall_s() - kl_seconds_at(status, "completionTime") < KL_MAX(json_integer_value(ttl), LEAST_TTL_S))
        return;
    json_t *options = json_pack("{s{ss ss}}", "preconditions", "uid", job->uid, "resourceVersion",
                                kl_text_at(resource, "metadata.resourceVersion"));
    kl_kube_target target = {KL_TRAINING_API, "trainingjobs", job->namespace, .name = job->name};
    kl_error err;
    kl_code rc =
        options ? kl_kube_call(c->kube, KL_KUBE_DELETE, &target, options, NULL, &err) : kl_fail_memory(&err);
    json_decref(options);
    if (rc == KL_ECONFLICT || rc == KL_ENOTFOUND) return;
    kl_logf(c->options->log, "%s/%s: %s", job->namespace, job->name,
            rc ? err.text : "deleted, as its time to live is over");
}

static void publish(controller *c, const kl_elastic_job *entry, json_t *resource) {
    const json_t *last = kl_at(resource, "status");
    json_t *status = entry->status;
    json_object_set(status, "observedGeneration", kl_at(resource, "metadata.generation"));
    if (json_equal(status, last)) return;
    json_t *body = json_copy(resource);
    json_object_set(body, "status", status);
    kl_kube_target target = {KL_TRAINING_API, "trainingjobs", entry->job.namespace, entry->job.name,
                             .subresource = "status"};
    kl_error err;
    kl_code rc = kl_kube_call(c->kube, KL_KUBE_UPDATE, &target, body, NULL, &err);
    json_decref(body);
    if (rc && rc != KL_ECONFLICT && rc != KL_ENOTFOUND) kl_logf(c->options->log, "%s", err.text);
    bool turned = differs(status, last, "phase") || differs(status, last, "reason");
    if (!rc && turned) post_event(c, &entry->job, status);
    if (!rc && (turned || differs(status, last, "workers")))
        kl_logf(c->options->log, "%s/%s: %s", target.namespace, target.name,
                kl_training_status_line(status).text);
}

/* Makes the writes that the job needs. Returns their failure, which the caller owns, or NULL. A job whose
 * writes failed is left alone until its time to retry. */
static json_t *write_changes(controller *c, kl_elastic_job *entry, bool *outdated) {
    const kl_training_job *job = &entry->job;
    json_t *failure = json_object_get(c->failures, job->uid);
    if (kl_is_at(failure, "revision", job->revision) &&
        (int64_t)kl_now_ms() < kl_integer_at(failure, "retry_ms"))
        return json_incref(failure);
    kl_object_writes changes = {0};
    if (entry->valid)
        kl_plan_changes(job, &entry->observed, entry->status, entry->workers, &changes);
    else
        kl_plan_clearing(job, &entry->observed, &changes);
    if (changes.stops_pods) kl_pod_output_save(c->kube, job, &entry->observed, c->options->log);
    kl_error err;
    uint32_t replaced_pods = changes.replaced_pods;
    kl_code rc = kl_object_writes_make(c->kube, job, &changes, &err);
    if (!rc) c->options->metrics->replaced_pods += replaced_pods;
    if (rc && rc != KL_EAGAIN) c->options->metrics->failed_writes++;
    *outdated = rc == KL_EAGAIN || rc == KL_EUNAVAILABLE;
    if (rc == KL_EDATA) { /* The next round sees this status, and stops what was created. */
        json_decref(entry->status);
        entry->status = kl_training_status_of(job, "Failed", "InvalidSpec", err.text, kl_wall_s());
    }
    if (!rc || rc == KL_EDATA || *outdated) return NULL;
    kl_make_printable(err.text);
    return json_pack("{ss so ss sI}", "reason", rc == KL_ECONFLICT ? "NameTaken" : "Refused", "message",
                     kl_json_text(err.text), "revision", job->revision, "retry_ms",
                     (json_int_t)kl_now_ms() + RETRY_MS);
}

static void reconcile(controller *c, kl_elastic_job *entry, json_t *resource, json_t *failures) {
    if (!entry->status || kl_is_terminating(resource)) return;
    bool outdated = false;
    json_t *failure = write_changes(c, entry, &outdated);
    if (failure && !kl_has_ended(entry->status)) {
        json_object_set(entry->status, "reason", kl_at(failure, "reason"));
        json_object_set(entry->status, "message", kl_at(failure, "message"));
    }
    if (failure) json_object_set_new(failures, entry->job.uid, failure);
    if (!outdated) publish(c, entry, resource);
    expire(c, &entry->job, resource);
}

static kl_code do_round(controller *c, kl_error *err) {
    const json_t *resources = c->view.items[JOBS];
    size_t count = json_array_size(resources), i;
    kl_elastic_job *entries = calloc(count + 1, sizeof *entries);
    if (!entries) return kl_fail_memory(err);
    json_t *indexes = json_object(), *failures = json_object(), *resource;
    json_array_foreach(resources, i, resource) {
        entries[i].observed = (kl_observed){.pods = json_array(), .events = json_array()};
        json_object_set_new(indexes, key_of(resource, kl_name_of(resource)).text,
                            json_integer((json_int_t)i));
    }
    group_by_job(&c->view, entries, indexes);
    json_array_foreach(resources, i, resource) compute_status(&entries[i], resource);
    kl_code rc = c->options->namespace ? KL_OK
                                       : kl_allocate_workers(entries, count, c->view.items[NODES],
                                                             c->view.items[PODS], c->options->max_load, err);
    kl_operator_metrics_count(c->options->metrics, entries, count);
    json_array_foreach(resources, i, resource) {
        if (!rc && !*c->options->stop) reconcile(c, &entries[i], resource, failures);
        kl_observed_free(&entries[i].observed);
        json_decref(entries[i].status);
    }
    json_decref(c->failures);
    c->failures = failures;
    json_decref(indexes);
    free(entries);
    return rc;
}

kl_code kl_controller_run(kl_kube *kube, const kl_controller_options *options, kl_error *err) {
    const char *namespace = options->namespace;
    const kl_kube_target targets[SOURCES] = {
        [JOBS] = {KL_TRAINING_API, "trainingjobs", .namespace = namespace},
        [RECORDS] = {"v1", "configmaps", namespace, .labels = KL_JOB_LABEL},
        [REPLICA_SETS] = {"apps/v1", "replicasets", namespace, .labels = KL_JOB_LABEL},
        [BATCH_JOBS] = {"batch/v1", "jobs", namespace, .labels = KL_JOB_LABEL},
        /* Other people's pods take room too. */
        [PODS] = {"v1", "pods", namespace, .labels = namespace ? KL_JOB_LABEL : NULL},
        [EVENTS] = {"v1", "events", namespace, .fields = "type=Warning"},
        [NODES] = {.api = "v1", .resource = "nodes"},
    };
    controller c = {.kube = kube, .options = options};
    kl_code rc = kl_informer_set_open(&c.view, kube, targets, namespace ? NODES : SOURCES, options->log, err);
    while (!rc && !*options->stop) {
        *options->ready = kl_informer_set_refresh(&c.view, LOOK_MS);
        if (*options->ready) rc = do_round(&c, err);
        kl_sleep_ms(REST_MS); /* Changes gather, and the informers catch up with this round's writes. */
    }
    kl_informer_set_close(&c.view);
    json_decref(c.failures);
    return rc;
}
