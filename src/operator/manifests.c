#include "operator/manifests.h"

#include <stdlib.h>

#include "net/job_secret.h"
#include "operator/pod_templates.h"

#define RBAC "rbac.authorization.k8s.io"

typedef struct {
    const kl_training_job *job;
    json_t *all;
    bool failed;
} builder;

/* kubectl would prune an object that carried the label of its ApplySet. */
static json_t *object_labels(const kl_training_job *job, const char *role) {
    json_t *labels = kl_job_labels(job, role);
    json_object_update_missing(labels, (json_t *)job->labels);
    json_object_del(labels, "applyset.kubernetes.io/part-of");
    if (!role) json_object_del(labels, KL_ROLE_LABEL);
    return labels;
}

/* Kueue and Volcano read these from the object that owns the pods. Returns NULL if there are none. */
static json_t *queue_annotations(const kl_training_job *job, bool for_workers) {
    json_t *annotations = json_object(), *value;
    const char *key;
    if (for_workers && job->queued && job->fewest_workers < job->most_workers) {
        json_object_set_new(annotations, "kueue.x-k8s.io/job-min-parallelism",
                            json_sprintf("%u", job->min_workers));
        if (!job->paddle)
            json_object_set_new(annotations, "kueue.x-k8s.io/job-completions-equal-parallelism",
                                json_string("true"));
    }
    if (for_workers && kl_is_at(job->spec, "schedulerName", "volcano"))
        json_object_set_new(annotations, "scheduling.volcano.sh/group-min-member",
                            json_sprintf("%u", job->min_workers));
    json_object_foreach((json_t *)job->annotations, key, value) {
        /* Those about a number of pods can only mean the workers. */
        bool counts_pods = strstr(key, "min-") || strstr(key, "parallelism");
        if ((strstr(key, "kueue.x-k8s.io/") || strstr(key, "volcano.sh/")) && (for_workers || !counts_pods))
            json_object_set(annotations, key, value);
    }
    if (json_object_size(annotations)) return annotations;
    json_decref(annotations);
    return NULL;
}

/* Adds an object with the job's labels and owner, and with the fields of `body`, which it takes. */
static void add(builder *b, const char *api, const char *kind, const char *name, const char *role,
                json_t *body) {
    const kl_training_job *job = b->job;
    json_t *owners = *job->uid
                         ? json_pack("[{ss ss ss ss sb}]", "apiVersion", KL_TRAINING_API, "kind",
                                     "TrainingJob", "name", job->name, "uid", job->uid, "controller", true)
                         : NULL;
    json_t *annotations =
        role ? queue_annotations(job, !strcmp(role, kl_pod_role_name(KL_POD_WORKER))) : NULL;
    json_t *object =
        json_pack("{ss ss s{ss ss* so so* so*}}", "apiVersion", api, "kind", kind, "metadata", "name", name,
                  "namespace", *job->namespace ? job->namespace : NULL, "labels", object_labels(job, role),
                  "annotations", annotations, "ownerReferences", owners);
    b->failed |= json_object_update_recursive(object, body) != 0;
    json_decref(body);
    b->failed |= json_array_append_new(b->all, object) != 0;
}

kl_path kl_record_name(const char *job_name) { return kl_path_of("%s-job", job_name); }

kl_path kl_output_name(const char *job_name) { return kl_path_of("%s-output", job_name); }

json_t *kl_record_spec(const kl_training_job *job) {
    char *text = json_dumps(job->spec, JSON_SORT_KEYS | JSON_COMPACT);
    json_t *spec = json_string(text);
    free(text);
    return spec;
}

static kl_path store_name(const kl_training_job *job) { return kl_path_of("kilter-%s", job->name); }

/* Takes `verbs`. If `first` is NULL, the rule applies to objects of any name. */
static json_t *rule(const char *group, const char *resource, json_t *verbs, const char *first,
                    const char *second) {
    return json_pack("{s[s] s[s] so so*}", "apiGroups", group, "resources", resource, "verbs", verbs,
                     "resourceNames", first ? json_pack("[ss*]", first, second) : NULL);
}

static json_t *member_rules(const kl_training_job *job) {
    if (!job->paddle)
        return json_pack("[o]", rule("coordination.k8s.io", "leases",
                                     json_pack("[ssss]", "get", "list", "watch", "update"),
                                     store_name(job).text, NULL));
    return json_pack(
        "[ooo]", rule("", "pods", json_pack("[sss]", "get", "list", "watch"), NULL, NULL),
        rule("coordination.k8s.io", "leases", json_pack("[sss]", "get", "create", "update"), NULL, NULL),
        rule("batch", "jobs", json_pack("[s]", "patch"), kl_workload_name(job, KL_POD_WORKER).text, NULL));
}

/* The monitor can stop the job's pods. A Role cannot be limited to pods by their labels, so the monitor may
 * patch pods only where there is no operator to do that (see kl_plan_replacing). */
static json_t *monitor_rules(const kl_training_job *job) {
    kl_path names[KL_POD_ROLES];
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) names[role] = kl_workload_name(job, role);
    const char *master = names[KL_POD_MASTER].text, *server = names[KL_POD_SERVER].text;
    return json_pack(
        "[ooooooo]",
        /* A Role gives access to its own namespace alone. */
        rule("", "namespaces", json_pack("[s]", "get"), NULL, NULL),
        rule("", "pods", json_pack("[sss*]", "list", "watch", *job->uid ? NULL : "patch"), NULL, NULL),
        rule("", "pods/log", json_pack("[s]", "get"), NULL, NULL),
        rule("", "configmaps", json_pack("[ssss]", "get", "list", "watch", "patch"),
             kl_record_name(job->name).text, kl_output_name(job->name).text),
        rule("apps", "replicasets", json_pack("[s]", "get"), master, server),
        rule("apps", "replicasets/scale", json_pack("[s]", "patch"), master, server),
        rule("batch", "jobs", json_pack("[ssss]", "get", "list", "watch", "patch"), names[KL_POD_WORKER].text,
             names[KL_POD_MONITOR].text));
}

static void add_account(builder *b, kl_pod_role role, const char *name, json_t *rules) {
    kl_path room;
    const char *account = kl_account_name(b->job, role, &room);
    if (account == room.text) add(b, "v1", "ServiceAccount", account, NULL, json_object());
    add(b, RBAC "/v1", "Role", name, NULL, json_pack("{so}", "rules", rules));
    add(b, RBAC "/v1", "RoleBinding", name, NULL,
        json_pack("{s{ss ss ss} s[{ss ss}]}", "roleRef", "apiGroup", RBAC, "kind", "Role", "name", name,
                  "subjects", "kind", "ServiceAccount", "name", account));
}

/* etcd's password crosses the network in the clear, so it must differ from the job's secret. The Secret is
 * immutable, because pods that read it at different times must agree. */
static void add_secret(builder *b) {
    char secret[KL_SECRET_TEXT_BYTES], password[KL_SECRET_TEXT_BYTES];
    kl_error err;
    if (kl_secret_draw(secret, &err) || kl_secret_draw(password, &err)) {
        b->failed = true;
        return;
    }
    add(b, "v1", "Secret", kl_unique_name(b->job).text, NULL,
        json_pack("{sb s{ss ss}}", "immutable", true, "stringData", KL_SECRET_KEY, secret, KL_PASSWORD_KEY,
                  password));
}

/* Kubernetes fills this Secret, and deletes it if the account does not exist yet. */
static void add_monitor_token(builder *b) {
    kl_path name = kl_monitor_token_name(b->job), room;
    if (!*name.text) return;
    add(b, "v1", "Secret", name.text, NULL,
        json_pack("{ss s{s{ss}}}", "type", "kubernetes.io/service-account-token", "metadata", "annotations",
                  "kubernetes.io/service-account.name", kl_account_name(b->job, KL_POD_MONITOR, &room)));
}

/* A ReplicaSet replaces a pod at once, where a Job waits ten seconds and then ever longer. One whose
 * workers have yet to be admitted starts empty, unless the job has no monitor that would fill it. */
static void add_replica_set(builder *b, kl_pod_role role, uint32_t workers) {
    bool waits = (b->job->queued || b->job->suspended) && !b->job->paddle;
    add(b, "apps/v1", "ReplicaSet", kl_workload_name(b->job, role).text, kl_pod_role_name(role),
        json_pack("{s{si s{so} so}}", "spec", "replicas", waits ? 0 : kl_pods_wanted(b->job, role, workers),
                  "selector", "matchLabels", kl_job_labels(b->job, kl_pod_role_name(role)), "template",
                  kl_pod_template(b->job, role, workers)));
}

/* A drain takes one holder at a time, and each hands over what it has before it goes. Kubernetes cannot count
 * a Job's pods against a maximum, so of workers that hold the model one must stay. */
static void add_disruption_budget(builder *b, kl_pod_role role) {
    add(b, "policy/v1", "PodDisruptionBudget", kl_workload_name(b->job, role).text, NULL,
        json_pack("{s{si ss s{so}}}", "spec", role == KL_POD_WORKER ? "minAvailable" : "maxUnavailable", 1,
                  "unhealthyPodEvictionPolicy", "AlwaysAllow", "selector", "matchLabels",
                  kl_job_labels(b->job, kl_pod_role_name(role))));
}

/* A Job counts a deleted pod as a failure, so these Jobs have no backoff limit, and status.c tells crashes
 * from lost pods. An Indexed Job keeps one worker's failures from delaying the others' replacements. There is
 * no podFailurePolicy, because a Job that has one waits for a pod that may never finish terminating. */
static json_t *job_policy(const kl_training_job *job, kl_pod_role role, uint32_t workers) {
    if (role == KL_POD_MONITOR) return json_pack("{si}", "backoffLimit", INT32_MAX);
    if (job->fault_tolerant) return json_pack("{si si}", "parallelism", workers, "backoffLimit", INT32_MAX);
    return json_pack("{ss si si si}", "completionMode", "Indexed", "completions", workers, "parallelism",
                     workers, job->paddle ? "backoffLimit" : "backoffLimitPerIndex",
                     job->paddle ? 0 : INT32_MAX);
}

static void add_job(builder *b, kl_pod_role role, uint32_t workers) {
    json_t *spec = job_policy(b->job, role, workers);
    b->failed |= json_object_set_new(spec, "template", kl_pod_template(b->job, role, workers)) != 0;
    if (role == KL_POD_WORKER && b->job->suspended) json_object_set_new(spec, "suspend", json_true());
    add(b, "batch/v1", "Job", kl_workload_name(b->job, role).text, kl_pod_role_name(role),
        json_pack("{so}", "spec", spec));
}

json_t *kl_manifests(const kl_training_job *job, uint32_t workers) {
    builder b = {.job = job, .all = json_array()};
    kl_path record = kl_record_name(job->name);
    add(&b, "v1", "ConfigMap", record.text, NULL, json_pack("{s{so}}", "data", "spec", kl_record_spec(job)));
    add(&b, "v1", "ConfigMap", kl_output_name(job->name).text, NULL, json_object());
    add_account(&b, KL_POD_WORKER, record.text, member_rules(job));
    if (job->fault_tolerant) add_secret(&b);
    if (!job->paddle) {
        add_account(&b, KL_POD_MONITOR, kl_workload_name(job, KL_POD_MONITOR).text, monitor_rules(job));
        add_monitor_token(&b);
        add(&b, "coordination.k8s.io/v1", "Lease", store_name(job).text, NULL,
            json_pack("{s{s{ss}}}", "metadata", "annotations", KL_FOLDER_ANNOTATION,
                      kl_training_job_out(job).text));
        add_disruption_budget(&b, KL_POD_MASTER);
        if (job->servers)
            add_disruption_budget(&b, KL_POD_SERVER);
        else if (job->replicas > 1 && job->min_workers > 1)
            add_disruption_budget(&b, KL_POD_WORKER);
        add_job(&b, KL_POD_MONITOR, workers);
    }
    for (kl_pod_role role = KL_POD_MASTER; role <= KL_POD_SERVER; role++)
        if (kl_pods_wanted(job, role, workers)) add_replica_set(&b, role, workers);
    add_job(&b, KL_POD_WORKER, workers);
    if (!b.failed) return b.all;
    json_decref(b.all);
    return NULL;
}
