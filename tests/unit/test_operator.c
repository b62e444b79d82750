/* The operator's decisions, on scenes written out by hand. tests/k8s checks them against a real cluster. */
#include "support/check.h"

#include <stdlib.h>

#include "base/yaml.h"
#include "operator/manifests.h"
#include "operator/monitor_pod.h"
#include "operator/node_fit.h"
#include "operator/reconcile.h"
#include "operator/status.h"
#include "operator/worker_allocation.h"

enum { NOW = 1000 };

#define OWN "image: i, command: [c], volume: {nfs: {}}, "
#define PADDLE(more) "image: i, paddle: {entrypoint: e, " more "}, "
#define TOLERANT                                                                                             \
    PADDLE("faultTolerant: true")                                                                            \
    "volumes: [{name: v, nfs: {}}], volumeMounts: [{name: v, mountPath: "                                    \
    "/v}], "

/* A pod is its role and index, and then any of its fields. Times are given in seconds. */
#define POD(role, index, fields) "{role: " role ", index: '" #index "', " fields "}, "
#define RUNS "status: {phase: Running}"
#define EXIT(status, from, to, more)                                                                         \
    "{terminated: {exitCode: " #status ", startedAt: " #from ", finishedAt: " #to ", " more "}}"
#define DIED(status, at, more)                                                                               \
    "status: {phase: Failed, containerStatuses: [{state: " EXIT(status, at, at, more) "}]}"
#define DYING(at)                                                                                            \
    "status: {phase: Running, conditions: [{type: Ready, status: 'False'}], containerStatuses: "             \
    "[{state: " EXIT(1, at, at, "") "}]}"
#define ENDED(at) "status: {phase: Succeeded, containerStatuses: [{state: " EXIT(0, at, at, "") "}]}"
#define LOOPS(restarts, from, to)                                                                            \
    "status: {phase: Running, containerStatuses: [{restartCount: " #restarts                                 \
    ", lastState: " EXIT(1, from, to, "message: 'kilter: diverged'") "}]}"
#define OVERFULL                                                                                             \
    "status: {phase: Failed, reason: Evicted, message: 'Pod ephemeral local storage usage exceeds 1Mi. '}"
#define BESIDE(worker, sidecar)                                                                              \
    "status: {phase: Running, containerStatuses: [{name: proxy, state: " sidecar                             \
    "}, {name: worker, state: " worker "}]}"
#define TRACKED(more) "metadata: {finalizers: [batch.kubernetes.io/job-tracking], " more "}, "
#define STOPPED POD("worker", 0, DIED(143, 990, ""))
#define GOING(at) "metadata: {deletionTimestamp: " #at "}, "
#define NO_NODE                                                                                              \
    "status: {phase: Pending, conditions: [{type: PodScheduled, status: 'False', message: '1 Insufficient "  \
    "cpu. preemption: 0/1'}]}"
#define REPORT(fields)                                                                                       \
    "{state: running, step: 5, total_steps: 9, reported_at: 999, advanced_at: 995, " fields "}"
#define FINISHED(pods) "{state: done, reported_at: 999, finished_pods: {" pods "}}"
#define OLD_REPORT "{state: running, step: 5, total_steps: 9, reported_at: 999, advanced_at: 500}"
#define DONE "{state: done, step: 9, total_steps: 9, reported_at: 999, advanced_at: 900, model_sha256: abc}"

static json_t *kept; /* whatever a test parses, until its end */

static json_t *keep(json_t *value) {
    assert_int_equal(json_array_append_new(kept, value), 0);
    return value;
}

KL_PRINTF(1, 2) static json_t *yaml(const char *fmt, ...) {
    char *text;
    va_list args;
    va_start(args, fmt);
    assert_true(vasprintf(&text, fmt, args) >= 0);
    va_end(args);
    json_t *documents;
    kl_error err;
    assert_ok(kl_yaml_parse((kl_span){(uint8_t *)text, strlen(text)}, text, &documents, &err));
    free(text);
    return json_array_get(keep(documents), 0);
}

static void spell_times(json_t *value) {
    size_t i;
    const char *key;
    json_t *item;
    json_array_foreach(value, i, item) spell_times(item);
    json_object_foreach(value, key, item) {
        spell_times(item);
        if (strstr("startedAt finishedAt deletionTimestamp", key) && json_is_integer(item))
            json_object_set_new(value, key, kl_time_text(json_integer_value(item)));
    }
}

static kl_training_job named_job(const char *name, const char *spec) {
    kl_training_job job;
    kl_error err;
    assert_ok(kl_training_job_read(
        yaml("{metadata: {name: %s, namespace: ns, uid: u}, spec: {%s}}", name, spec), &job, &err));
    return job;
}

static kl_training_job job_of(const char *spec) { return named_job("j", spec); }

static json_t *pods_of(const kl_training_job *job, const char *text) {
    json_t *pods = yaml("[%s]", text), *pod;
    size_t i;
    spell_times(pods);
    json_array_foreach(pods, i, pod) {
        const char *role = kl_text_at(pod, "role");
        json_object_update_recursive(pod,
                                     yaml("metadata: {name: %s-%zu, uid: %s-%zu, annotations: "
                                          "{batch.kubernetes.io/job-completion-index: '%s'}, "
                                          "labels: {" KL_ROLE_LABEL ": %s, " KL_REVISION_LABEL ": '%s'}}",
                                          role, i, job->name, i, kl_text_at(pod, "index"), role,
                                          kl_at(pod, "old") ? "0" : job->revision));
    }
    return pods;
}

static void record(kl_observed *observed, const char *key, const json_t *value) {
    char *text = json_dumps(value, 0);
    json_object_set_new(kl_at(observed->record, "data"), key, json_string(text));
    free(text);
}

/* As if its manifests had been applied. It needs no freeing. */
static kl_observed observed_of(const kl_training_job *job, uint32_t workers, const char *pods,
                               const char *report) {
    kl_observed observed = {.pods = pods_of(job, pods)};
    json_t *manifests = keep(kl_manifests(job, workers)), *object;
    size_t i;
    json_array_foreach(manifests, i, object) {
        json_object_set(kl_at(object, "metadata"), "uid", kl_at(object, "metadata.name"));
        if (kl_at(object, "data.spec")) observed.record = object;
        if (kl_role_of(object) < KL_POD_ROLES) observed.workloads[kl_role_of(object)] = object;
    }
    if (report) record(&observed, "report", yaml("%s", report));
    return observed;
}

static void test_pods_give_a_status(void **state) {
    (void)state;
    static const struct {
        const char *name, *spec, *pods, *report, *line;
    } cases[] = {
        {"nothing yet", OWN, "", NULL, "Pending, 0/2 workers"},
        {"all is well", OWN, POD("worker", 0, RUNS) POD("worker", 1, RUNS),
         REPORT("loss: 0.25, waiting_for: w"), "Running, 2/2 workers, step 5/9, loss 0.25"},
        {"one pod has no node", OWN, POD("worker", 0, RUNS) POD("worker", 1, NO_NODE), REPORT(""),
         "Running, 1/2 workers, step 5/9: Unschedulable: worker-1 has no node: 1 Insufficient cpu."},
        {"an image is missing", OWN,
         POD("master", 0,
             "status: {containerStatuses: [{state: {waiting: {reason: ImagePullBackOff, message: m}}}]}"),
         NULL, "Pending, 0/2 workers: ImagePullBackOff: master-0 cannot start: m"},
        {"a pod that never terminates is not live", OWN,
         POD("worker", 0, GOING(900) RUNS) POD("worker", 1, RUNS), REPORT(""),
         "Running, 1/2 workers, step 5/9: StuckTerminating: worker-0 should have ended, and no longer "
         "counts: its node may be lost"},
        {"nor is one on a silent node", OWN,
         POD("worker", 0, "status: {phase: Running, conditions: [{type: Ready, status: 'False'}]}"),
         REPORT(""), "Running, 0/2 workers, step 5/9"},
        {"nor one of an earlier revision", OWN "retries: 0",
         POD("worker", 0, "old: true, " RUNS) POD("worker", 1, "old: true, " DIED(1, 999, "")), NULL,
         "Pending, 0/2 workers"},
        {"a stall names what is awaited", OWN, POD("worker", 0, RUNS),
         "{reported_at: 999, watched_since: 980, waiting_for: w}",
         "Running, 1/2 workers: Waiting: waiting for w"},
        {"a start is no stall", OWN, POD("worker", 0, RUNS),
         "{reported_at: 999, watched_since: 995, waiting_for: w}", "Running, 1/2 workers"},
        {"old figures are called so", OWN, POD("worker", 0, RUNS), "{reported_at: 900}",
         "Running, 1/2 workers: NoReport: j-monitor has stopped reporting, so these figures are old"},
        {"a full disk", OWN, POD("worker", 0, RUNS), REPORT("checkpoint_error: full"),
         "Running, 1/2 workers, step 5/9: CheckpointsFailing: full"},

        {"a crash shows at once, with its last line", OWN,
         POD("worker", 0, DIED(1, 999, "message: \"Traceback\\nKeyError: 1\\n\"")), NULL,
         "Pending, 0/2 workers: Crashed: worker-0 exited with status 1: KeyError: 1"},
        {"but not before its pod has ended, lest that be deleted", OWN "retries: 0",
         POD("worker", 0, ENDED(999)) POD("worker", 1, DYING(999)), DONE,
         "Running, 0/2 workers, step 9/9: Finishing: the model is written; waiting for the workers to exit"},
        {"unless a sidecar keeps the pod", OWN "retries: 0", POD("worker", 0, DYING(980)), NULL,
         "Failed: Crashed: worker-0 exited with status 1"},
        {"the third of one worker fails the job", OWN,
         POD("worker", 1, DIED(1, 960, "")) POD("worker", 1, DIED(139, 990, ""))
             POD("worker", 1, DIED(1, 970, "")),
         OLD_REPORT, "Failed, step 5/9: Crashed: worker-1 died of signal 11 (Segmentation fault) (3 times)"},
        {"but not those of several at once", OWN "retries: 1",
         POD("worker", 0, DIED(1, 960, "")) POD("worker", 1, DIED(1, 960, "")), OLD_REPORT,
         "Running, 0/2 workers, step 5/9: Crashed: worker-0 exited with status 1"},
        {"nor those before the last step", OWN "retries: 0",
         POD("worker", 0, DIED(1, 960, "")) POD("worker", 0, RUNS), REPORT(""),
         "Running, 1/2 workers, step 5/9"},
        {"nor deletions, drains, evictions and preemptions", OWN "retries: 0",
         POD("worker", 0, GOING(999) DIED(137, 999, "")) POD("worker", 0, DIED(143, 999, ""))
             POD("worker", 0,
                 "status: {reason: Evicted, containerStatuses: [{state: " EXIT(137, 1, 999, "") "}]}")
                 POD("worker", 0,
                     "status: {conditions: [{type: DisruptionTarget, status: 'True'}], containerStatuses: "
                     "[{state: " EXIT(137, 1, 999, "") "}]}"),
         OLD_REPORT, "Running, 0/2 workers, step 5/9"},
        {"however many, and whatever their status", OWN "retries: 0",
         POD("worker", 0, GOING(999) DIED(143, 999, "")) POD("worker", 0, GOING(999) DIED(143, 999, ""))
             POD("worker", 0, GOING(999) DIED(143, 999, "")),
         OLD_REPORT, "Running, 0/2 workers, step 5/9"},
        {"nor a restart of the node", OWN "retries: 0",
         POD("worker", 0, DIED(255, 999, "reason: Unknown"))
             POD("worker", 1, DIED(137, 999, "reason: ContainerStatusUnknown")),
         OLD_REPORT, "Running, 0/2 workers, step 5/9"},
        {"a worker that keeps exiting with 143 shows", OWN "retries: 0", STOPPED STOPPED, OLD_REPORT,
         "Running, 0/2 workers, step 5/9: Crashed: worker-1 exited with status 143, though Kubernetes did "
         "not stop it"},
        {"and then fails the job", OWN, STOPPED STOPPED STOPPED, OLD_REPORT,
         "Failed, step 5/9: Crashed: worker-2 exited with status 143, though Kubernetes did not stop it (3 "
         "times)"},
        {"unless the job advances", OWN, STOPPED STOPPED STOPPED, REPORT(""),
         "Running, 0/2 workers, step 5/9"},
        {"a failure names the records that the worker had", OWN "retries: 0",
         POD("worker", 0, DIED(137, 999, "reason: OOMKilled")), REPORT("suspect: slot 2 of step 6"),
         "Failed, step 5/9: OOMKilled: worker-0 ran out of memory; it was computing slot 2 of step 6"},
        {"too little memory names the field", OWN "retries: 0",
         POD("worker", 0,
             "spec: {containers: [{resources: {limits: {memory: 1Gi}}}]}, " DIED(137, 999,
                                                                                 "reason: OOMKilled")),
         NULL,
         "Failed: OOMKilled: worker-0 ran out of its 1Gi of memory: raise "
         "spec.workers.resources.limits.memory"},
        {"a master that keeps failing", OWN, POD("master", 0, LOOPS(2, 980, 990)), OLD_REPORT,
         "Failed, step 5/9: Crashed: master-0 exited with status 1: kilter: diverged (3 times)"},
        {"but not one that made steps in between", OWN, POD("master", 0, LOOPS(7, 400, 990)), OLD_REPORT,
         "Running, 0/2 workers, step 5/9: Crashed: master-0 exited with status 1: kilter: diverged"},

        {"a pod that exceeds its own storage has crashed", OWN "retries: 0", POD("worker", 0, OVERFULL), NULL,
         "Failed: Evicted: worker-0 was evicted: Pod ephemeral local storage usage exceeds 1Mi."},
        {"a server's successors add up", OWN "retries: 1",
         POD("pserver", 0, OVERFULL) POD("pserver", 0, OVERFULL), NULL,
         "Failed: Evicted: pserver-1 was evicted: Pod ephemeral local storage usage exceeds 1Mi. (2 times)"},
        {"so has one whose init container fails", OWN "retries: 0",
         POD("worker", 0,
             "status: {phase: Failed, initContainerStatuses: [{name: fetch, state: " EXIT(
                 4, 9, 9, "message: gone") "}]}"),
         NULL, "Failed: Crashed: the init container fetch of worker-0 exited with status 4: gone"},
        {"a sidecar's crash is not the worker's", OWN "retries: 0",
         POD("worker", 0, BESIDE("{running: {}}", EXIT(1, 9, 9, ""))), REPORT(""),
         "Running, 1/2 workers, step 5/9"},
        {"nor does it keep a job from its end", OWN,
         POD("worker", 0, BESIDE(EXIT(0, 9, 9, ""), "{running: {}}")), DONE,
         "Succeeded, step 9/9: the model is /data/j/model.safetensors"},

        {"success", OWN, POD("worker", 0, ENDED(990)) POD("worker", 1, NO_NODE), DONE,
         "Succeeded, step 9/9: the model is /data/j/model.safetensors"},
        {"waits for a script's own last work", OWN, POD("worker", 0, ENDED(990)) POD("worker", 1, RUNS), DONE,
         "Running, 1/2 workers, step 9/9: Finishing: the model is written; waiting for the workers to exit"},
        {"however long that takes", OWN, POD("worker", 0, ENDED(100)) POD("worker", 1, RUNS),
         FINISHED("worker-0: true, worker-1: true"),
         "Running, 1/2 workers: Finishing: the model is written; waiting for the workers to exit"},
        {"but not for a worker that hangs before it", OWN,
         POD("worker", 0, ENDED(900)) POD("worker", 1, RUNS), FINISHED("worker-0: true"),
         "Succeeded: the model is /data/j/model.safetensors; worker-1 never reached the end of training, and "
         "was stopped"},
        {"once its mark has had time to show", OWN, POD("worker", 0, ENDED(930)) POD("worker", 1, RUNS),
         FINISHED("worker-0: true"),
         "Running, 1/2 workers: Finishing: the model is written; waiting for the workers to exit"},
        {"and only if workers leave marks", OWN, POD("worker", 0, ENDED(100)) POD("worker", 1, RUNS),
         FINISHED(""),
         "Running, 1/2 workers: Finishing: the model is written; waiting for the workers to exit"},
        {"a crash in a script's last work counts", OWN,
         POD("worker", 0, ENDED(990)) POD("worker", 1, DIED(1, 990, "")), DONE,
         "Running, 0/2 workers, step 9/9: Crashed: worker-1 exited with status 1"},
        {"a folder that was done before is no success", OWN, "", DONE,
         "Running, 0/2 workers, step 9/9: Finishing: the model is written; waiting for the workers to exit"},
        {"nor is a command that trains nothing", OWN,
         POD("worker", 0, ENDED(990)) POD("worker", 1, ENDED(990)), "{reported_at: 999}",
         "Failed: ExitedEarly: every worker exited with status 0, but the job is not done: the command must "
         "train with Kilter, to the end"},
        {"though the report may lag behind the workers", OWN,
         POD("worker", 0, ENDED(990)) POD("worker", 1, ENDED(990)), REPORT(""),
         "Running, 0/2 workers, step 5/9"},

        {"one failure fails a plain Paddle job", PADDLE("") "workers: {min: 2}",
         POD("worker", 0, DIED(1, 9, "")) POD("worker", 1, RUNS), NULL,
         "Failed: Crashed: worker-0 exited with status 1"},
        {"all of whose trainers must succeed", PADDLE("") "workers: {min: 2}", POD("worker", 0, ENDED(9)),
         NULL, "Running, 0/2 workers"},
        {"one is enough with fault tolerance", TOLERANT,
         POD("worker", 0, DIED(1, 9, "")) POD("worker", 0, ENDED(9)), NULL, "Succeeded"},
        {"which ends at as many failures as trainers", TOLERANT,
         POD("worker", 0, DIED(1, 8, "")) POD("worker", 0, DIED(2, 9, "")), NULL,
         "Failed: Crashed: worker-1 exited with status 2"},
        {"or when a pserver keeps failing", TOLERANT,
         POD("worker", 0, RUNS) POD("pserver", 0, LOOPS(2, 989, 990)), NULL,
         "Failed: Crashed: pserver-1 exited with status 1: kilter: diverged (3 times)"},
        {"but not at its second try", TOLERANT, POD("pserver", 0, LOOPS(1, 989, 990)), NULL,
         "Pending, 0/2 workers: Crashed: pserver-0 exited with status 1: kilter: diverged"},
        {"nor after it has served for long", TOLERANT, POD("pserver", 0, LOOPS(7, 100, 990)), NULL,
         "Pending, 0/2 workers: Crashed: pserver-0 exited with status 1: kilter: diverged"},
        {"each of its trainers may be stopped twice", TOLERANT,
         STOPPED STOPPED STOPPED STOPPED POD("worker", 0, RUNS), NULL, "Running, 1/2 workers"},
        {"but not for ever", TOLERANT, STOPPED STOPPED STOPPED STOPPED STOPPED, NULL,
         "Failed: Crashed: worker-4 exited with status 143, though Kubernetes did not stop it (5 times)"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_training_job job = job_of(cases[i].spec);
        kl_observed observed = observed_of(&job, 2, cases[i].pods, cases[i].report);
        kl_path line = kl_training_status_line(keep(kl_training_status(&job, &observed, NOW)));
        if (strcmp(line.text, cases[i].line) != 0) fail_msg("%s: got '%s'", cases[i].name, line.text);
    }
}

static void test_events_explain_what_pods_do_not(void **state) {
    (void)state;
    kl_training_job job = job_of(OWN);
    kl_observed observed = observed_of(&job, 1, POD("worker", 0, "status: {phase: Pending}"), NULL);
    observed.events =
        yaml("[{involvedObject: {uid: j-master}, reason: FailedCreate, message: quota},"
             " {involvedObject: {uid: j-0}, reason: FailedMount, message: new, lastTimestamp: b},"
             " {involvedObject: {uid: j-0}, reason: FailedMount, message: old, lastTimestamp: a}]");
    assert_contains(kl_training_status_line(keep(kl_training_status(&job, &observed, NOW))).text,
                    "FailedMount: worker-0 cannot start: new");
    observed.pods = pods_of(&job, POD("worker", 0, RUNS));
    assert_contains(kl_training_status_line(keep(kl_training_status(&job, &observed, NOW))).text,
                    "FailedCreate: j-master lacks pods: quota");
    observed.pods = pods_of(&job, POD("worker", 0, RUNS) POD("master", 0, RUNS));
    assert_string_equal(kl_training_status_line(keep(kl_training_status(&job, &observed, NOW))).text,
                        "Running, 1/1 workers");
}

static void test_the_job_remembers_pods_that_were_collected(void **state) {
    (void)state;
    kl_training_job job = job_of(OWN);
    kl_observed observed = observed_of(&job, 4, POD("worker", 3, DIED(1, 990, "")), DONE);
    assert_true(kl_is_at(keep(kl_training_status(&job, &observed, NOW)), "phase", "Running"));
    json_object_set(observed.workloads[KL_POD_WORKER], "status", yaml("completedIndexes: '0,2-3'"));
    assert_true(kl_is_at(keep(kl_training_status(&job, &observed, NOW)), "phase", "Succeeded"));
}

static void test_only_a_new_step_is_an_advance(void **state) {
    (void)state;
    static const int steps[] = {0, 7, 3, 7, 8}, advanced_at[] = {0, 11, 11, 11, 14};
    const json_t *last = NULL;
    for (int i = 0; i < (int)KL_COUNT(steps); i++) {
        json_t *status = yaml("step: %d", steps[i]);
        kl_monitor_stamp(status, last, 10 + i);
        assert_int_equal(kl_integer_at(status, "advanced_at"), advanced_at[i]);
        assert_int_equal(kl_integer_at(status, "watched_since"), 10);
        last = status;
    }
}

/* Each change as "+name" (create), "-name" (delete) or "name{spec}". */
static kl_path plan(const kl_training_job *job, const kl_observed *observed, uint32_t workers) {
    kl_object_writes changes = {0};
    kl_plan_changes(job, observed, keep(kl_training_status(job, observed, NOW)), workers, &changes);
    kl_path text = {""};
    for (const kl_object_write *c = changes.list.at; c && c < changes.list.at + changes.list.count; c++) {
        char *spec = c->verb == KL_KUBE_MERGE_PATCH ? json_dumps(kl_at(c->body, "spec"), JSON_COMPACT) : NULL;
        text = kl_path_of("%s%s%s%s ", text.text,
                          c->verb == KL_KUBE_CREATE   ? "+"
                          : c->verb == KL_KUBE_DELETE ? "-"
                                                      : "",
                          c->name.text, spec ? spec : "");
        free(spec);
    }
    kl_object_writes_free(&changes);
    return text;
}

static void test_sizes_change_in_place_and_all_else_restarts(void **state) {
    (void)state;
    kl_training_job job = job_of(OWN), larger = job_of(OWN "workers: {count: 3}, servers: {count: 2}"),
                    other = job_of(OWN "threads: 2");
    kl_observed observed = observed_of(&job, 1, "", NULL);
    assert_string_equal(plan(&job, &observed, 1).text, "");
    assert_string_equal(plan(&larger, &observed, 3).text,
                        "j-job j-pserver{\"replicas\":2} j-worker{\"parallelism\":3,\"completions\":3} ");
    assert_string_equal(plan(&other, &observed, 1).text, "-j-master -j-pserver -j-worker -j-monitor ");
    observed.workloads[KL_POD_SERVER] = NULL;
    assert_contains(plan(&job, &observed, 1).text, "+j-pserver");

    other.uid = "of a later job with the same name";
    assert_null(strstr(plan(&other, &observed, 1).text, "-j-"));
}

static void test_only_a_pod_that_was_lost_is_replaced_at_once(void **state) {
    (void)state;
    static const struct {
        const char *name, *pod, *plan;
    } cases[] = {
        {"deleted", POD("worker", 0, TRACKED("deletionTimestamp: 999") RUNS), "worker-0 "},
        {"and released already", POD("worker", 0, GOING(999) RUNS), ""},
        {"evicted by its node",
         POD("worker", 0,
             TRACKED("") "status: {phase: Failed, conditions: [{type: DisruptionTarget, status: 'True'}]}"),
         "worker-0 "},
        {"refused by its node", POD("worker", 0, TRACKED("") "status: {phase: Failed, reason: OutOfcpu}"),
         ""},
        {"crashed", POD("worker", 0, TRACKED("") DIED(1, 999, "")), ""},
        {"crashed beside a sidecar",
         POD("worker", 0, TRACKED("") BESIDE(EXIT(1, 999, 999, ""), "{running: {}}")),
         "worker-0{\"activeDeadlineSeconds\":1} "},
    };
    kl_training_job job = job_of(OWN);
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_observed observed = observed_of(&job, 1, cases[i].pod, NULL);
        kl_path got = plan(&job, &observed, 1);
        if (strcmp(got.text, cases[i].plan) != 0) fail_msg("%s: got '%s'", cases[i].name, got.text);
    }
}

static void test_a_paddle_job_keeps_its_folder_and_a_namesake_gets_another(void **state) {
    (void)state;
    kl_training_job job = job_of(TOLERANT), changed = job_of(TOLERANT "workers: {min: 2}"), namesake = job;
    namesake.uid = "another";
    assert_string_not_equal(job.revision, changed.revision);
    assert_contains(kl_training_job_out(&job).text, "/v/.kilter-j-");
    assert_string_equal(kl_training_job_out(&job).text, kl_training_job_out(&changed).text);
    assert_string_not_equal(kl_training_job_out(&job).text, kl_training_job_out(&namesake).text);
}

static void test_an_end_stops_the_pods_and_stands(void **state) {
    (void)state;
    kl_training_job job = job_of(OWN "retries: 0");
    kl_observed observed = observed_of(&job, 1, POD("worker", 0, RUNS), DONE);
    assert_string_equal(plan(&job, &observed, 4).text, "j-master{\"replicas\":0} j-pserver{\"replicas\":0} ");

    observed = observed_of(&job, 2, POD("worker", 0, ENDED(999)) POD("worker", 1, NO_NODE), DONE);
    assert_contains(plan(&job, &observed, 2).text, "j-worker{\"suspend\":true}");

    observed = observed_of(&job, 1, POD("worker", 0, DIED(1, 999, "")), NULL);
    assert_string_equal(plan(&job, &observed, 1).text,
                        "j-job j-master{\"replicas\":0} j-pserver{\"replicas\":0} "
                        "j-worker{\"activeDeadlineSeconds\":1} j-monitor{\"backoffLimit\":0} ");
    record(&observed, "outcome", keep(kl_training_status(&job, &observed, NOW)));
    kl_observed later = {.record = observed.record};
    assert_true(kl_is_at(keep(kl_training_status(&job, &later, NOW)), "phase", "Failed"));
    assert_string_equal(plan(&job, &later, 1).text, "");
}

#define NODE(fields)                                                                                         \
    "{metadata: {name: a, labels: {zone: x, cores: '8'}}, status: {conditions: [{type: Ready, status: "      \
    "'True'}], "                                                                                             \
    "allocatable: {cpu: 8, memory: 1Gi, nvidia.com/gpu: '4'}}, " fields "}"
#define REQUIRED(terms)                                                                                      \
    "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [" terms  \
    "]}}}"
#define TERM(key, operator, values)                                                                          \
    "{matchExpressions: [{key: " key ", operator: " operator", values: [" values "]}]}, "
#define TAINTED "spec: {taints: [{key: spot, value: a, effect: NoSchedule}]}"

static void test_which_nodes_admit_a_pod(void **state) {
    (void)state;
    static const struct {
        const char *node, *pod;
        bool admitted;
    } cases[] = {
        {NODE(""), "", true},
        {"{status: {conditions: [{type: Ready, status: Unknown}]}}", "", false},
        {NODE("spec: {unschedulable: true}"), "", false},
        {NODE(""), "nodeSelector: {zone: x}", true},
        {NODE(""), "nodeSelector: {zone: z}", false},
        {NODE(TAINTED), "", false},
        {NODE(TAINTED), "tolerations: [{key: spot, value: a}]", true},
        {NODE(TAINTED), "tolerations: [{key: spot, value: b}]", false},
        {NODE(TAINTED), "tolerations: [{operator: Exists}]", true},
        {NODE(TAINTED), "tolerations: [{operator: Exists, effect: NoExecute}]", false},
        {NODE(""), REQUIRED(TERM("zone", "In", "z") TERM("cores", "Gt", "'4'")), true},
        {NODE(""), REQUIRED(TERM("zone", "NotIn", "x") TERM("cores", "Lt", "'4'") TERM("gpu", "Exists", "")),
         false},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++)
        if (kl_node_admits(yaml("%s", cases[i].node), yaml("{%s}", cases[i].pod)) != cases[i].admitted)
            fail_msg("%s on %s", cases[i].pod, cases[i].node);
}

static void test_a_pod_requests_as_the_scheduler_counts(void **state) {
    (void)state;
    kl_resources request =
        kl_pod_request(yaml("{containers: [{resources: {requests: {cpu: 0.1}, limits: {cpu: 9, memory: 1Ki, "
                            "amd.com/gpu: 2}}}], overhead: {cpu: 1m},"
                            " initContainers: [{restartPolicy: Always, resources: {requests: {cpu: 20m, "
                            "memory: '1e3'}}}, {resources: {requests: {memory: 1M}}}]}"));
    assert_int_equal(request.millicpu, 121);
    assert_int_equal(request.memory_bytes, 1001000);
    assert_int_equal(request.gpus, 2);
}

#define GPU "resources: {limits: {nvidia.com/gpu: 1}}"
#define ON_GPU "spec: {nodeName: a, containers: [{" GPU "}]}, "
#define FOUR                                                                                                 \
    POD("worker", 0, ON_GPU RUNS)                                                                            \
    POD("worker", 1, ON_GPU RUNS) POD("worker", 2, ON_GPU RUNS) POD("worker", 3, ON_GPU RUNS)

#define PLACED(role) POD(role, 0, "spec: {nodeName: a}, " RUNS)
#define SUPPORT PLACED("master") PLACED("pserver") PLACED("monitor")

static void test_jobs_share_a_node_of_four_gpus(void **state) {
    (void)state;
    static const struct {
        const char *name, *pods, *report, *second, *second_pods, *strangers;
        uint32_t first_gets, second_gets;
    } cases[] = {
        {"a pending job gets room", FOUR, NULL, "count: 3", "", "", 1, 3},
        {"but not one that could not run anyway", FOUR, NULL, "count: 4", "", "", 4, 4},
        {"nor one for other nodes", FOUR, NULL, "count: 1, nodeSelector: {zone: z}", "", "", 4, 1},
        {"nor one that has failed", FOUR, NULL, "count: 1", POD("worker", 0, DIED(1, 999, "")), "", 4, 1},
        {"equals get the same", FOUR, NULL, "max: 8", "", "", 2, 2},
        {"a job that cannot use more gives way", FOUR, REPORT("speedup: [1, 1, 1, 1]"), "max: 8", "", "", 1,
         3},
        {"other people's pods take room", "", NULL, "max: 8", "",
         POD("web", 0, ON_GPU RUNS) POD("web", 0, ON_GPU RUNS), 1, 1},
        {"unless they end", "", NULL, "max: 8", "",
         POD("web", 0, ON_GPU ENDED(9)) POD("web", 0, ON_GPU GOING(9) RUNS), 2, 2},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_elastic_job elastic_jobs[2] = {
            {.job = named_job("first", OWN "workers: {max: 8, " GPU "}")},
            {.job = named_job("second",
                              kl_path_of(OWN "retries: 0, workers: {%s, " GPU "}", cases[i].second).text)}};
        kl_training_job stranger = named_job("stranger", OWN);
        json_t *pods = pods_of(&stranger, cases[i].strangers);
        for (int e = 0; e < 2; e++) {
            kl_elastic_job *elastic_job = &elastic_jobs[e];
            elastic_job->observed = observed_of(
                &elastic_job->job, 4, e ? cases[i].second_pods : cases[i].pods, e ? NULL : cases[i].report);
            elastic_job->status = keep(kl_training_status(&elastic_job->job, &elastic_job->observed, NOW));
            elastic_job->valid = true;
            elastic_job->workers = elastic_job->job.most_workers;
            json_array_extend(pods, elastic_job->observed.pods);
        }
        kl_error err;
        assert_ok(kl_allocate_workers(elastic_jobs, 2, yaml("[" NODE("") "]"), pods, 1, &err));
        if (elastic_jobs[0].workers != cases[i].first_gets || elastic_jobs[1].workers != cases[i].second_gets)
            fail_msg("%s: got %u and %u", cases[i].name, elastic_jobs[0].workers, elastic_jobs[1].workers);
    }
}

static void test_a_job_asks_for_the_workers_that_no_node_has_room_for(void **state) {
    (void)state;
    static const struct {
        const char *name, *report;
        double max_load;
        uint32_t gets;
    } cases[] = {
        {"up to its maximum", NULL, 1, 8},
        {"or as many as would help", REPORT("speedup: [1, 2, 3, 4, 5, 6, 6]"), 1, 6},
        {"but none that would pass the target load", NULL, 0.5, 2},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_elastic_job entry = {.job = job_of(OWN "workers: {max: 8, " GPU "}"), .valid = true};
        entry.observed = observed_of(&entry.job, 8, FOUR SUPPORT, cases[i].report);
        kl_error err;
        assert_ok(kl_allocate_workers(&entry, 1, yaml("[" NODE("") "]"), entry.observed.pods,
                                      cases[i].max_load, &err));
        if (entry.workers != cases[i].gets) fail_msg("%s: got %u", cases[i].name, entry.workers);
    }
}

static void test_only_a_job_that_has_yet_to_start_needs_a_volume(void **state) {
    (void)state;
    kl_training_job job = job_of(PADDLE("faultTolerant: true"));
    kl_error err;
    assert_int_equal(kl_check_startable(&job, &(kl_observed){0}, &err), KL_EINVAL);
    assert_non_null(strstr(err.text, "needs a volume"));
    kl_observed running = {.record = yaml("metadata: {labels: {" KL_REVISION_LABEL ": '%s'}}", job.revision)};
    assert_ok(kl_check_startable(&job, &running, &err));
    char *manifests = json_dumps(keep(kl_manifests(&job, 1)), 0);
    assert_null(strstr(manifests, "CHECKPOINT_PATH"));
    free(manifests);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pods_give_a_status),
        cmocka_unit_test(test_events_explain_what_pods_do_not),
        cmocka_unit_test(test_only_a_new_step_is_an_advance),
        cmocka_unit_test(test_sizes_change_in_place_and_all_else_restarts),
        cmocka_unit_test(test_a_paddle_job_keeps_its_folder_and_a_namesake_gets_another),
        cmocka_unit_test(test_only_a_job_that_has_yet_to_start_needs_a_volume),
        cmocka_unit_test(test_an_end_stops_the_pods_and_stands),
        cmocka_unit_test(test_the_job_remembers_pods_that_were_collected),
        cmocka_unit_test(test_only_a_pod_that_was_lost_is_replaced_at_once),
        cmocka_unit_test(test_a_job_asks_for_the_workers_that_no_node_has_room_for),
        cmocka_unit_test(test_which_nodes_admit_a_pod),
        cmocka_unit_test(test_a_pod_requests_as_the_scheduler_counts),
        cmocka_unit_test(test_jobs_share_a_node_of_four_gpus),
    };
    kept = json_array();
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    json_decref(kept);
    return failures;
}
