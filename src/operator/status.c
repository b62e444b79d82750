#include "operator/status.h"

#include <stdlib.h>

#include "base/printable.h"
#include "base/util.h"
#include "operator/pod_diagnosis.h"

enum {
    MOST_WORKERS = 1024,
    STALL_S = 10,
    SILENT_MONITOR_S = 60,
    /* Once all workers have exited, the job fails if it still looks unfinished after this long. A job that
     * has begun training gets the longer time, because a shared file system may hide its end for a minute. */
    UNDECLARED_S = 3,
    UNFINISHED_S = 90,
    /* A worker that exits with 143 gets this many, however few `retries` the job has. */
    LEAST_STOP_RETRIES = 2,
    HEALTHY_RUN_S = 600, /* After a run of this length, Kubernetes too forgets a container's crashes. */
};

/* This sums up the pods that have had one index of the workers' Job. */
typedef struct {
    kl_crash last, last_stop;
    uint32_t crashes, stops; /* These count since the job last advanced. A stop is an exit with 143. */
    bool live, succeeded;
} worker_index;

typedef struct {
    const kl_training_job *job;
    const kl_observed *observed;
    const json_t *report;
    int64_t advanced_s, last_exit_s;
    uint32_t wanted, live, succeeded, crashed; /* These count workers. */
    uint32_t present[KL_POD_ROLES]; /* These count pods that have not ended and are not being deleted. */
    uint32_t evicted[KL_POD_ROLES]; /* These count pods that exceeded their storage since the last step. */
    /* `unfinished` counts live workers that have yet to reach the end of their training loop, and `finished`
     * those that reached it and then succeeded. */
    uint32_t unfinished, finished;
    const json_t *unfinished_pod; /* This is one of the unfinished workers. */
    bool retrying;                /* A worker crashed after the last step, and has yet to succeed. */
    kl_pod_diagnosis failure, crash, delay, leftover;
    worker_index by_index[MOST_WORKERS];
} pod_counts;

static void fail_by(pod_counts *s, const kl_crash *crash, uint32_t times) {
    kl_pod_diagnosis last = {0};
    kl_pod_diagnosis_note_crash(&last, crash);
    /* The master knows which records a lost worker had, but not why it was lost. */
    const char *suspect = kl_role_of(crash->pod) == KL_POD_WORKER ? kl_text_at(s->report, "suspect") : "";
    kl_pod_diagnosis_note(&s->failure, last.reason, "%s%s%s%s", last.message,
                          times > 1 ? kl_path_of(" (%u times)", times).text : "",
                          *suspect ? "; it was computing " : "", suspect);
}

static void see_worker(pod_counts *s, const json_t *pod, int64_t now_s) {
    unsigned long number = kl_pod_index(pod);
    if (number >= KL_MIN(s->wanted, MOST_WORKERS)) return;
    worker_index *at = &s->by_index[number];
    kl_crash crash = kl_pod_crash(pod);
    bool live = kl_pod_is_working(pod), succeeded = kl_pod_has_succeeded(pod);
    s->live += live;
    s->succeeded += succeeded;
    bool marked = json_object_get(kl_at(s->report, "finished_pods"), kl_name_of(pod));
    s->finished += succeeded && marked;
    s->unfinished += live && !marked;
    if (live && !marked) s->unfinished_pod = pod;
    at->live |= live;
    at->succeeded |= succeeded;
    if (succeeded)
        s->last_exit_s =
            KL_MAX(s->last_exit_s, kl_seconds_at(kl_main_container(pod), "state.terminated.finishedAt"));
    if (!crash.pod) return;
    /* A pod ends a moment after its container does. Stopping the Job before then would delete the pod and its
     * output. */
    if (!kl_pod_has_ended(pod) && now_s < crash.ended_s + STALL_S) {
        s->retrying |= !crash.stopped;
        return;
    }
    if (crash.stopped) {
        at->stops += crash.ended_s >= s->advanced_s;
        if (crash.ended_s >= at->last_stop.ended_s) at->last_stop = crash;
        return;
    }
    s->crashed++;
    at->crashes += crash.ended_s >= s->advanced_s;
    if (crash.ended_s >= at->last.ended_s) at->last = crash;
}

/* Masters and servers restart within their pod, whose status keeps only the last run and the number of
 * runs. */
static void see_server(pod_counts *s, const json_t *pod) {
    kl_crash crash = kl_pod_crash(pod);
    if (!crash.pod || crash.stopped) return;
    if (crash.restarted && (s->job->paddle || crash.ended_s < s->advanced_s)) return;
    if (kl_pod_has_ended(pod)) { /* An evicted pod stays, and another takes its place. */
        if (crash.ended_s < s->advanced_s) return;
        crash.count = ++s->evicted[kl_role_of(pod)];
    }
    kl_pod_diagnosis_note_crash(&s->crash, &crash);
    /* A run was in vain if the job did not advance during it. A Paddle job reports no steps, so there a short
     * run counts as in vain. */
    bool in_vain = s->job->paddle ? crash.ended_s - crash.began_s < HEALTHY_RUN_S
                                  : (s->job->retries ? crash.began_s : crash.ended_s) >= s->advanced_s;
    if (!crash.restarted && crash.count > s->job->retries && in_vain) fail_by(s, &crash, crash.count);
}

static void see_monitor(pod_counts *s, const json_t *pod) {
    kl_crash crash = kl_pod_crash(pod);
    if (!crash.pod || crash.stopped || crash.ended_s < kl_integer_at(s->report, "reported_at")) return;
    kl_pod_diagnosis_note_crash(&s->crash, &crash);
}

static void see_pod(pod_counts *s, const json_t *pod, int64_t now_s) {
    kl_pod_role role = kl_role_of(pod);
    bool ended = kl_pod_has_ended(pod);
    if (role == KL_POD_ROLES || !kl_is_current(s->job, pod)) return;
    s->present[role] += !ended && !kl_is_terminating(pod);
    if (role == KL_POD_WORKER)
        see_worker(s, pod, now_s);
    else if (role == KL_POD_MONITOR)
        see_monitor(s, pod);
    else
        see_server(s, pod);
    if (!ended) kl_pod_diagnosis_note_delay(&s->delay, pod, s->observed->events);
    if (!ended && kl_is_terminating(pod) &&
        now_s > kl_seconds_at(pod, "metadata.deletionTimestamp") + STALL_S)
        kl_pod_diagnosis_note(&s->leftover, "StuckTerminating",
                              "%s should have ended, and no longer counts: its node may be lost",
                              kl_name_of(pod));
}

/* Kubernetes collects finished pods, as when their node is removed, but their Job remembers them. Its list of
 * indexes reads like "0,2-4". */
static void see_collected_workers(pod_counts *s, int64_t now_s) {
    const json_t *workload = s->observed->workloads[KL_POD_WORKER];
    if (!kl_is_current(s->job, workload)) return;
    uint32_t seen = s->succeeded;
    for (const char *next = kl_text_at(workload, "status.completedIndexes"); *next;) {
        char *end;
        unsigned long first = strtoul(next, &end, 10),
                      last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long i = first; i <= last && i < KL_MIN(s->wanted, MOST_WORKERS); i++) {
            s->succeeded += !s->by_index[i].succeeded;
            s->by_index[i].succeeded = true;
        }
        next = end + (*end != 0);
    }
    if (!kl_at(workload, "status.completedIndexes"))
        s->succeeded = KL_MAX(s->succeeded, (uint32_t)kl_integer_at(workload, "status.succeeded"));
    if (s->succeeded > seen && s->succeeded >= s->wanted)
        s->last_exit_s = kl_at(workload, "status.completionTime")
                             ? kl_seconds_at(workload, "status.completionTime")
                             : now_s;
}

/* One stop may have been deliberate, but a worker that is stopped whenever it starts will never train. */
static void check_stops(pod_counts *s, const worker_index *at) {
    uint32_t allowed = KL_MAX(s->job->retries, LEAST_STOP_RETRIES);
    if (s->job->fault_tolerant)
        allowed *= s->wanted; /* Its trainers have no index, so all count as the first. */
    if (at->stops > 1 && !at->live) kl_pod_diagnosis_note_crash(&s->crash, &at->last_stop);
    if (at->stops > allowed) fail_by(s, &at->last_stop, at->stops);
}

static void check_workers(pod_counts *s) {
    for (uint32_t i = 0; i < KL_MIN(s->wanted, MOST_WORKERS); i++) {
        const worker_index *at = &s->by_index[i];
        if (at->succeeded) continue;
        check_stops(s, at);
        if (!at->last.pod) continue;
        s->retrying |= at->crashes > 0;
        if (at->crashes || !at->live) kl_pod_diagnosis_note_crash(&s->crash, &at->last);
        if (!s->job->paddle && at->crashes > s->job->retries) fail_by(s, &at->last, at->crashes);
    }
}

/* A quota or an admission rule refuses a pod before it exists, so that shows only in its workload's
 * events. */
static void see_workloads(pod_counts *s) {
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) {
        const json_t *workload = s->observed->workloads[role];
        if (!kl_is_current(s->job, workload)) continue;
        const json_t *event = kl_newest_event(s->observed->events, workload),
                     *failed = kl_condition_of(workload, "Failed", "True");
        uint32_t pods = s->present[role] + (role == KL_POD_WORKER ? s->succeeded : 0);
        if (kl_is_at(event, "reason", "FailedCreate") && pods < kl_pods_wanted(s->job, role, s->wanted))
            kl_pod_diagnosis_note(&s->delay, "FailedCreate", "%s lacks pods: %s", kl_name_of(workload),
                                  kl_text_at(event, "message"));
        if (failed && *s->crash.reason)
            kl_pod_diagnosis_note(&s->failure, s->crash.reason, "%s", s->crash.message);
        if (failed)
            kl_pod_diagnosis_note(&s->failure, kl_text_at(failed, "reason"), "%s: %s", kl_name_of(workload),
                                  kl_text_at(failed, "message"));
    }
}

/* These are EDL's rules: a fault-tolerant job needs one trainer to succeed, and fails only if all crash. Any
 * other needs all to succeed, and fails if one crashes. */
static bool paddle_has_succeeded(pod_counts *s) {
    bool tolerant = s->job->fault_tolerant;
    if (s->succeeded >= (tolerant ? 1 : s->wanted) && !s->live) return true;
    if (!s->succeeded || !tolerant)
        if (s->crashed >= (tolerant ? s->wanted : 1))
            kl_pod_diagnosis_note(&s->failure, s->crash.reason, "%s", s->crash.message);
    return false;
}

/* A worker that is still in its training loop, long after another has run the whole script, is hung or joined
 * too late. The job need not wait for it. */
static bool only_hung_workers_remain(const pod_counts *s) {
    return s->finished && s->unfinished == s->live &&
           kl_integer_at(s->report, "reported_at") > s->last_exit_s + UNFINISHED_S;
}

/* The model must be written, and the workers must have exited, since a script may have more to do after
 * training. */
static bool own_has_succeeded(pod_counts *s) {
    if (kl_is_at(s->report, "state", "done"))
        return s->succeeded && (!s->live || only_hung_workers_remain(s)) && !s->retrying;
    int64_t patience_s = kl_integer_at(s->report, "total_steps") ? UNFINISHED_S : UNDECLARED_S;
    if (s->succeeded >= s->wanted && kl_integer_at(s->report, "reported_at") > s->last_exit_s + patience_s)
        kl_pod_diagnosis_note(
            &s->failure, "ExitedEarly",
            "every worker exited with status 0, but the job is not done: the command must train with "
            "Kilter, to the end");
    return false;
}

static kl_pod_diagnosis worst_problem(const pod_counts *s, int64_t now_s) {
    kl_pod_diagnosis diagnosis = *s->crash.reason ? s->crash : s->delay;
    int64_t reported_s = kl_integer_at(s->report, "reported_at");
    int64_t still_s = reported_s - KL_MAX(s->advanced_s, kl_integer_at(s->report, "watched_since"));
    const char *awaited = kl_text_at(s->report, "waiting_for");
    if (*kl_text_at(s->report, "checkpoint_error"))
        kl_pod_diagnosis_note(&diagnosis, "CheckpointsFailing", "%s",
                              kl_text_at(s->report, "checkpoint_error"));
    if (s->report && now_s - reported_s > SILENT_MONITOR_S)
        kl_pod_diagnosis_note(&diagnosis, "NoReport", "%s has stopped reporting, so these figures are old",
                              kl_workload_name(s->job, KL_POD_MONITOR).text);
    if (*awaited && (kl_is_at(s->report, "state", "paused") || still_s >= STALL_S))
        kl_pod_diagnosis_note(&diagnosis, "Waiting", "waiting for %s", awaited);
    if (kl_is_at(s->report, "state", "done"))
        kl_pod_diagnosis_note(&diagnosis, "Finishing",
                              "the model is written; waiting for the workers to exit");
    return *diagnosis.reason ? diagnosis : s->leftover;
}

json_t *kl_training_status_of(const kl_training_job *job, const char *phase, const char *reason,
                              const char *message, int64_t now_s) {
    /* The message may quote a pod's output or the job's file, and kubectl prints it unescaped. */
    kl_path printable = kl_path_of("%s", message);
    kl_make_printable(printable.text);
    message = printable.text;
    json_t *status =
        json_pack("{ss ss* so* si ss}", "phase", phase, "reason", *reason ? reason : NULL, "message",
                  *message ? kl_json_text(message) : NULL, "runningWorkers", 0, "revision", job->revision);
    if (kl_has_ended(status))
        json_object_update_new(
            status, json_pack("{so s[{ss ss ss so so}]}", "completionTime", kl_time_text(now_s), "conditions",
                              "type", phase, "status", "True", "reason", *reason ? reason : phase, "message",
                              kl_json_text(message), "lastTransitionTime", kl_time_text(now_s)));
    return status;
}

static void add_metrics(const pod_counts *s, json_t *status) {
    long long total = kl_integer_at(s->report, "total_steps");
    if (!kl_has_ended(status))
        json_object_update_new(status,
                               json_pack("{so si si}", "workers", json_sprintf("%u/%u", s->live, s->wanted),
                                         "runningWorkers", s->live, "wantedWorkers", s->wanted));
    if (total)
        json_object_set_new(status, "progress",
                            json_sprintf("%lld/%lld", (long long)kl_integer_at(s->report, "step"), total));
    if (json_is_number(kl_at(s->report, "loss")))
        json_object_set_new(status, "loss", json_sprintf("%.4g", kl_json_get_real(s->report, "loss")));
    if (kl_integer_at(s->report, "best_step"))
        json_object_set(status, "bestStep", kl_at(s->report, "best_step"));
    if (json_is_true(kl_at(s->report, "stopped_early")))
        json_object_set_new(status, "stoppedEarly", json_true());
    if (kl_is_at(status, "phase", "Succeeded") && !s->job->paddle)
        json_object_set(status, "modelSha256", kl_at(s->report, "model_sha256"));
}

static json_t *held_status(const kl_training_job *job, int64_t now_s) {
    kl_path message = kl_path_of("the Job %s is suspended%s", kl_workload_name(job, KL_POD_WORKER).text,
                                 job->queued ? " until Kueue admits it: see kubectl get workloads" : "");
    if (job->suspended && *job->uid)
        return kl_training_status_of(job, "Pending", "Suspended", "it goes on once spec.suspend is false",
                                     now_s);
    return kl_training_status_of(job, "Pending", job->queued ? "Queued" : "Suspended", message.text, now_s);
}

static json_t *conclude(pod_counts *s, int64_t now_s) {
    bool succeeded = s->job->paddle ? paddle_has_succeeded(s) : own_has_succeeded(s);
    if (*s->failure.reason)
        return kl_training_status_of(s->job, "Failed", s->failure.reason, s->failure.message, now_s);
    if (succeeded) {
        kl_path message = kl_path_of("the model is %s/model.safetensors", kl_training_job_out(s->job).text);
        if (!s->job->paddle && s->unfinished_pod)
            message = kl_path_of("%s; %s never reached the end of training, and was stopped", message.text,
                                 kl_name_of(s->unfinished_pod));
        return kl_training_status_of(s->job, "Succeeded", "", s->job->paddle ? "" : message.text, now_s);
    }
    if (kl_is_held(s->job, s->observed)) return held_status(s->job, now_s);
    kl_pod_diagnosis diagnosis = worst_problem(s, now_s);
    bool begun = s->live || s->succeeded ||
                 (kl_integer_at(s->report, "step") && !kl_is_at(s->report, "state", "stopped"));
    return kl_training_status_of(s->job, begun ? "Running" : "Pending", diagnosis.reason, diagnosis.message,
                                 now_s);
}

json_t *kl_training_status(const kl_training_job *job, const kl_observed *observed, int64_t now_s) {
    json_t *status = kl_observed_recorded(job, observed, "outcome");
    if (kl_has_ended(status)) return status;
    json_decref(status);
    json_t *report = kl_observed_recorded(job, observed, "report");
    pod_counts s = {.job = job,
                    .observed = observed,
                    .report = report,
                    .advanced_s = kl_integer_at(report, "advanced_at"),
                    .wanted = kl_observed_workers(job, observed)};
    if (!s.wanted) s.wanted = job->most_workers;
    size_t i;
    const json_t *pod;
    json_array_foreach(observed->pods, i, pod) see_pod(&s, pod, now_s);
    see_collected_workers(&s, now_s);
    check_workers(&s);
    see_workloads(&s);
    status = conclude(&s, now_s);
    add_metrics(&s, status);
    json_decref(report);
    return status;
}

kl_path kl_training_status_line(const json_t *status) {
    static const char *const parts[][3] = {{"workers", ", ", " workers"},
                                           {"progress", ", step ", ""},
                                           {"loss", ", loss ", ""},
                                           {"reason", ": ", ""},
                                           {"message", ": ", ""}};
    kl_path line = kl_path_of("%s", kl_text_at(status, "phase"));
    for (size_t i = 0; i < KL_COUNT(parts); i++)
        if (*kl_text_at(status, parts[i][0]))
            line =
                kl_path_of("%s%s%s%s", line.text, parts[i][1], kl_text_at(status, parts[i][0]), parts[i][2]);
    return line;
}
