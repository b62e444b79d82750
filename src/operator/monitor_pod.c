#include "operator/monitor_pod.h"

#include <stdio.h>

#include "base/clock.h"
#include "job/job_dir.h"
#include "operator/informer_set.h"
#include "operator/manifests.h"
#include "operator/pod_output.h"
#include "operator/reconcile.h"
#include "operator/status.h"

enum { RECORD, PODS, WORKERS, SOURCES };
enum {
    LOOK_MS = 400,
    REST_MS = 100,
    BUCKET_LOOK_MS = 3000,
    /* Reports slow down as the job ages: somebody is likely to watch a new job, and an old one should cost
     * the API server little. */
    FASTEST_REPORT_MS = 1000,
    SLOWEST_REPORT_MS = 10000,
    AGE_PER_REPORT = 30,
    LOG_MS = 30000,
    MOST_REPORT_BYTES = 512 << 10, /* This is half of what a ConfigMap holds. */
};

typedef struct {
    kl_kube *kube;
    const kl_monitor_options *options;
    kl_informer_set view;
    char revision[17];
    json_t *report; /* This is the newest report, which may not be in the record yet. */
    json_t *logged; /* This is the status that was last logged. */
    json_t *looked_pods;
    uint64_t looked_ms, began_ms, reported_ms, logged_ms;
    bool over;
    bool sized, sized_as_held; /* The masters and servers have been set to the numbers for that state. */
} monitor;

void kl_monitor_stamp(json_t *status, const json_t *last, int64_t now_s) {
    int64_t step = kl_integer_at(status, "step"), furthest = kl_integer_at(last, "furthest_step");
    json_object_set_new(status, "reported_at", json_integer(now_s));
    json_object_set_new(status, "watched_since",
                        json_integer(last ? kl_integer_at(last, "watched_since") : now_s));
    json_object_set_new(status, "furthest_step", json_integer(KL_MAX(step, furthest)));
    json_object_set_new(status, "advanced_at",
                        json_integer(step > furthest ? now_s : kl_integer_at(last, "advanced_at")));
    if (json_dumpb(status, NULL, 0, JSON_COMPACT) <= MOST_REPORT_BYTES) return;
    json_object_del(status, "workers");
    json_object_del(status, "processes");
}

static kl_path finish_mark(const json_t *pod) {
    return kl_path_of("%s%s", &KL_FINISH_MARK[1], kl_name_of(pod));
}

/* Returns an object whose keys name the pods whose workers have left a finish mark. */
static json_t *finished_pods(kl_storage *storage, const kl_observed *observed) {
    json_t *finished = json_object(), *pod;
    size_t i;
    json_array_foreach(observed->pods, i, pod) {
        if (kl_role_of(pod) == KL_POD_WORKER &&
            !kl_storage_stat(storage, finish_mark(pod).text, &(uint64_t){0}, &(kl_error){0}))
            json_object_set_new(finished, kl_name_of(pod), json_true());
    }
    return finished;
}

/* The monitor goes on reporting through an outage of the bucket. */
static kl_code open_folder(const kl_training_job *job, kl_storage *storage, kl_error *err) {
    kl_code rc = kl_storage_open(storage, kl_training_job_out(job).text, err);
    storage->is_impatient = true;
    return rc;
}

/* This is called once the job has ended. A mark that stays does no harm, since no later pod has that name. */
static void remove_finish_marks(const kl_training_job *job, const kl_observed *observed) {
    kl_storage storage;
    kl_error ignored;
    kl_code rc = open_folder(job, &storage, &ignored);
    for (size_t i = 0; !rc && i < json_array_size(observed->pods); i++)
        rc = kl_storage_remove(&storage, finish_mark(json_array_get(observed->pods, i)).text, &ignored);
}

/* A look at a bucket takes several requests, so it is rare while no pod changes. */
static bool is_look_due(monitor *m, const kl_training_job *job, const kl_observed *observed) {
    if (kl_is_bucket_url(kl_training_job_out(job).text) && kl_now_ms() - m->looked_ms < BUCKET_LOOK_MS &&
        json_equal(m->looked_pods, observed->pods))
        return false;
    json_decref(m->looked_pods);
    m->looked_pods = json_incref(observed->pods);
    m->looked_ms = kl_now_ms();
    return true;
}

static void look_at_folder(monitor *m, const kl_training_job *job, const kl_observed *observed,
                           int64_t now_s) {
    kl_path folder = kl_training_job_out(job);
    json_t *status;
    kl_error err;
    kl_storage storage;
    if (open_folder(job, &storage, &err) || m->options->read_status(&storage, &status, &err))
        status = json_pack("{ss so}", "state", "stopped", "waiting_for",
                           err.code == KL_ENOTFOUND ? json_sprintf("a master to make %s", folder.text)
                                                    : kl_json_text(err.text));
    int64_t servers = kl_integer_at(status, "size.servers");
    if (kl_status_is_live(status) && servers && job->servers && servers != job->servers &&
        m->options->ask_for_servers(&storage, job->servers, &err))
        kl_logf(m->options->log, "%s", err.text);
    if (kl_is_at(status, "state", "done"))
        json_object_set_new(status, "finished_pods", finished_pods(&storage, observed));
    if (!m->report) m->report = kl_observed_recorded(job, observed, "report");
    kl_monitor_stamp(status, m->report, now_s);
    json_decref(m->report);
    m->report = status;
}

static bool is_report_due(const monitor *m, const kl_training_job *job, const kl_observed *observed) {
    json_t *recorded = kl_observed_recorded(job, observed, "report");
    bool turned = !kl_is_at(recorded, "state", kl_text_at(m->report, "state"));
    json_decref(recorded);
    uint64_t now_ms = kl_now_ms(), gap_ms = (now_ms - m->began_ms) / AGE_PER_REPORT;
    return turned || now_ms - m->reported_ms >= KL_MIN(KL_MAX(gap_ms, FASTEST_REPORT_MS), SLOWEST_REPORT_MS);
}

static void log_status(monitor *m, json_t *status) {
    if (kl_is_at(m->logged, "phase", kl_text_at(status, "phase")) &&
        kl_is_at(m->logged, "reason", kl_text_at(status, "reason")) && kl_now_ms() - m->logged_ms < LOG_MS)
        return;
    kl_logf(m->options->log, "%s", kl_training_status_line(status).text);
    json_decref(m->logged);
    m->logged = json_incref(status);
    m->logged_ms = kl_now_ms();
}

/* The status is computed from the recorded report, not the newest, so that the monitor and the operator
 * agree. */
static kl_code act(monitor *m, const kl_training_job *job, kl_observed *observed, int64_t now_s,
                   json_t **status, kl_error *err) {
    kl_object_writes changes = {0};
    *status = kl_training_status(job, observed, now_s);
    if (kl_has_ended(*status) || kl_is_at(m->report, "state", "done")) {
        if (kl_observed_fetch_workloads(m->kube, job, observed, err)) return err->code;
        kl_plan_termination(job, observed, *status, &changes);
    }
    if (changes.stops_pods) kl_pod_output_save(m->kube, job, observed, m->options->log);
    if (!kl_has_ended(*status) && is_report_due(m, job, observed)) {
        kl_plan_recording(observed, "report", m->report, &changes);
        m->reported_ms = kl_now_ms();
    }
    return kl_object_writes_make(m->kube, job, &changes, err);
}

/* Does what the operator would for a running job, since there may be none. */
static kl_code maintain(monitor *m, const kl_training_job *job, kl_observed *observed, kl_error *err) {
    if (*job->uid || !kl_is_current(job, observed->workloads[KL_POD_WORKER])) return KL_OK;
    kl_object_writes changes = {0};
    if (!m->sized || m->sized_as_held != kl_is_held(job, observed)) {
        if (kl_observed_fetch_workloads(m->kube, job, observed, err)) return err->code;
        kl_plan_servers(job, observed, &changes);
    }
    kl_plan_replacing(job, observed, &changes);
    kl_code rc = kl_object_writes_make(m->kube, job, &changes, err);
    m->sized = !rc;
    m->sized_as_held = kl_is_held(job, observed);
    return rc;
}

static kl_code do_round(monitor *m, const kl_training_job *job, kl_observed *observed, kl_error *err) {
    int64_t now_s = kl_wall_s();
    json_t *status;
    if (is_look_due(m, job, observed)) look_at_folder(m, job, observed, now_s);
    kl_code rc = act(m, job, observed, now_s, &status, err);
    if (!rc && !kl_has_ended(status)) rc = maintain(m, job, observed, err);
    if (rc && rc != KL_EAGAIN) kl_logf(m->options->log, "%s; still trying", err->text);
    m->over = !rc && kl_has_ended(status);
    if (m->over) remove_finish_marks(job, observed);
    if (m->over && kl_is_at(status, "phase", "Failed"))
        rc = kl_fail(err, KL_EFAILED, 0, "%s", kl_training_status_line(status).text);
    else if (!rc)
        log_status(m, status);
    json_decref(status);
    return m->over ? rc : KL_OK;
}

static kl_code look(monitor *m, json_t *record, kl_error *err) {
    kl_observed observed = {.record = json_incref(record),
                            .pods = json_incref(m->view.items[PODS]),
                            .workloads[KL_POD_WORKER] =
                                json_incref(json_array_get(m->view.items[WORKERS], 0))};
    json_t *resource;
    kl_training_job job;
    kl_code rc = kl_training_job_recall(record, &resource, &job, err);
    if (!*m->revision) snprintf(m->revision, sizeof m->revision, "%s", job.revision);
    /* After a change of the spec, this pod may have the wrong volume. It does nothing, since it is about to
     * be deleted. */
    if (!rc && !strcmp(m->revision, job.revision)) rc = do_round(m, &job, &observed, err);
    json_decref(resource);
    kl_observed_free(&observed);
    return rc;
}

/* This pod may be stopping because its namespace is being deleted. The workers' Job must then be ended, or it
 * would hold up the deletion (see kl_plan_abandoning). */
static kl_code release_namespace(monitor *m, kl_error *err) {
    kl_training_job job = {.name = m->options->name, .namespace = m->options->namespace};
    kl_kube_target target = {"v1", "namespaces", .name = job.namespace};
    kl_observed observed = {0};
    kl_object_writes changes = {0};
    json_t *namespace;
    kl_code rc = kl_kube_call(m->kube, KL_KUBE_GET, &target, NULL, &namespace, err);
    if (!rc && kl_is_terminating(namespace)) rc = kl_observed_fetch_workloads(m->kube, &job, &observed, err);
    kl_plan_abandoning(&observed, &changes);
    if (changes.list.count || changes.failed) rc = kl_object_writes_make(m->kube, &job, &changes, err);
    kl_observed_free(&observed);
    json_decref(namespace);
    return rc;
}

kl_code kl_monitor_run(kl_kube *kube, const kl_monitor_options *options, kl_error *err) {
    kl_path record_name = kl_record_name(options->name),
            workers_name = kl_workload_name(&(kl_training_job){.name = options->name}, KL_POD_WORKER);
    kl_path labels = kl_path_of(KL_JOB_LABEL "=%s", options->name);
    const kl_kube_target targets[SOURCES] = {
        [RECORD] = {"v1", "configmaps", options->namespace, .name = record_name.text},
        [PODS] = {"v1", "pods", options->namespace, .labels = labels.text},
        [WORKERS] = {"batch/v1", "jobs", options->namespace, .name = workers_name.text}};
    monitor m = {.kube = kube, .options = options, .began_ms = kl_now_ms()};
    kl_code rc = kl_informer_set_open(&m.view, kube, targets, SOURCES, options->log, err);
    while (!rc && !m.over && !*options->stop) {
        json_t *record =
            kl_informer_set_refresh(&m.view, LOOK_MS) ? json_array_get(m.view.items[RECORD], 0) : NULL;
        if (record) rc = look(&m, record, err);
        kl_sleep_ms(REST_MS);
    }
    if (!rc && !m.over && release_namespace(&m, err)) kl_logf(options->log, "%s", err->text);
    kl_informer_set_close(&m.view);
    json_decref(m.report);
    json_decref(m.logged);
    json_decref(m.looked_pods);
    return rc;
}
