#include "operator/pod_templates.h"

#include <stdio.h>

#include "base/util.h"
#include "operator/template_merge.h"

#define ETCD_MOUNT "/var/lib/kilter-etcd"
#define SECRET_MOUNT "/var/run/secrets/kilter.dev"
#define TOKEN_MOUNT "/var/run/secrets/kubernetes.io/serviceaccount"

enum { USER = 65532, LOST_NODE_SECONDS = 30 };

static json_t *copy_or_array(const json_t *array) { return array ? json_deep_copy(array) : json_array(); }

static void copy_field(json_t *to, const char *key, const json_t *from) {
    if (kl_at(from, key)) json_object_set_new(to, key, json_deep_copy(kl_at(from, key)));
}

static json_t *number_text(int64_t number) { return json_sprintf("%lld", (long long)number); }

/* Takes `value`. In a container's command and variables Kubernetes expands $(NAME), and turns $$ into $. This
 * doubles each $ of a text, so that the program gets it as it was. Any other value comes back unchanged. */
static json_t *literal(json_t *value) {
    const char *text = json_string_value(value);
    if (!text || !strchr(text, '$')) return value;
    kl_buf escaped = {0};
    for (; *text; text++) kl_buf_printf(&escaped, *text == '$' ? "%c$" : "%c", *text);
    json_decref(value);
    value = escaped.failed ? NULL : json_string((char *)escaped.data);
    kl_buf_free(&escaped);
    return value;
}

/* Appends the user's words to a command, and gives the command. */
static json_t *add_words(json_t *command, const json_t *words) {
    size_t i;
    json_t *word;
    json_array_foreach(words, i, word) json_array_append_new(command, literal(json_incref(word)));
    return command;
}

/* Takes `value`, which is a text or a source. A variable of the user's with that name takes its place. */
static void add_variable(const kl_training_job *job, json_t *container, const char *name, json_t *value) {
    size_t i;
    const json_t *given;
    json_array_foreach(kl_at(job->spec, "env"), i, given) {
        if (!kl_is_at(given, "name", name)) continue;
        json_decref(value);
        return;
    }
    const char *key = json_is_string(value) ? "value" : "valueFrom";
    json_array_append_new(kl_at(container, "env"), json_pack("{ss so}", "name", name, key, literal(value)));
}

static json_t *pod_field(const char *path) { return json_pack("{s{ss}}", "fieldRef", "fieldPath", path); }

/* ---- Kilter's own jobs */

static json_t *probe(const char *path, int period_s, int failures) {
    return json_pack("{s{ss ss} si si si}", "httpGet", "path", path, "port", "http", "periodSeconds",
                     period_s, "timeoutSeconds", 5, "failureThreshold", failures);
}

static void serve(const kl_training_job *job, kl_pod_role role, json_t *container, json_t *command) {
    add_variable(job, container, "POD_IP", pod_field("status.podIP"));
    add_variable(job, container, KL_LINGER_VARIABLE, json_string("1"));
    json_array_append_new(command, json_string("--listen=$(POD_IP)"));
    json_array_append_new(command, json_sprintf("--http=[::]:%d", KL_POD_HTTP_PORT));
    add_words(command, kl_at(kl_role_spec(job, role), "args"));
    json_object_update_new(container,
                           json_pack("{s[{ss si}] so so}", "ports", "name", "http", "containerPort",
                                     KL_POD_HTTP_PORT, "livenessProbe", probe("/healthz", 10, 6),
                                     "readinessProbe", probe("/readyz", 5, 3)));
}

static json_t *master_command(const kl_training_job *job, uint32_t workers) {
    json_t *command = json_pack("[ss o]", "kilter", "master", json_sprintf("--workers=%u", workers));
    /* With this flag, the servers get a share whatever `auto` finds. */
    if (kl_at(job->spec, "servers.count"))
        json_array_append_new(command, json_sprintf("--servers=%u", job->servers));
    if (kl_at(job->spec, "strategy"))
        json_array_append_new(command, json_sprintf("--strategy=%s", kl_text_at(job->spec, "strategy")));
    if (job->replicas > 1) json_array_append_new(command, json_sprintf("--replicas=%u", job->replicas));
    if (job->min_workers > 1)
        json_array_append_new(command, json_sprintf("--min-workers=%u", job->min_workers));
    return command;
}

static void add_finish_mark(const kl_training_job *job, json_t *container) {
    json_t *folder = literal(json_string(kl_training_job_out(job).text));
    add_variable(job, container, "KILTER_POD_NAME", pod_field("metadata.name"));
    if (folder)
        json_array_append_new(
            kl_at(container, "env"),
            json_pack("{ss so}", "name", "KILTER_FINISH_MARK", "value",
                      json_sprintf("%s" KL_FINISH_MARK "$(KILTER_POD_NAME)", json_string_value(folder))));
    json_decref(folder);
}

/* Sets the same thread counts as `kilter run` does, since they decide the model's last bits. */
static json_t *worker_command(const kl_training_job *job, json_t *container) {
    static const char *const thread_counts[] = {"KILTER_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS",
                                                "OPENBLAS_NUM_THREADS"};
    copy_field(container, "workingDir", job->spec);
    add_finish_mark(job, container);
    if (kl_at(job->spec, "from"))
        add_variable(job, container, "KILTER_FROM", json_string(kl_text_at(job->spec, "from")));
    if (kl_at(job->spec, "train"))
        return add_words(json_pack("[ss]", "kilter", "worker"), kl_at(job->spec, "train"));
    for (size_t i = 0; i < KL_COUNT(thread_counts); i++)
        add_variable(job, container, thread_counts[i],
                     number_text(KL_MAX(kl_integer_at(job->spec, "threads"), 1)));
    add_variable(job, container, "PYTHONUNBUFFERED", json_string("1"));
    /* Libraries look for these, and the image has no entry for the pod's user id. */
    if (!kl_at(job->spec, "securityContext") || kl_integer_at(job->spec, "securityContext.runAsUser")) {
        add_variable(job, container, "USER", json_string("kilter"));
        add_variable(job, container, "HOME", json_string("/tmp"));
    }
    return add_words(json_array(), kl_at(job->spec, "command"));
}

/* No fixed amounts would suit every LimitRange and quota, but a namespace that admits the master admits its
 * like. */
static json_t *monitor_command(const kl_training_job *job, json_t *container) {
    json_t *master = kl_pod_template(job, KL_POD_MASTER, 1), *amounts, *amount;
    if (!kl_at(container, "resources")) {
        const char *kind, *name;
        void *next;
        copy_field(container, "resources", json_array_get(kl_at(master, "spec.containers"), 0));
        json_object_foreach(kl_at(container, "resources"), kind, amounts) {
            json_object_foreach_safe(amounts, next, name, amount) {
                if (strchr(name, '/')) json_object_del(amounts, name); /* It needs no device. */
            }
        }
    }
    json_decref(master);
    return json_pack("[sso]", "kilter", "operator", json_sprintf("--monitor=%s", job->name));
}

/* These settings meet Kubernetes's "restricted" Pod Security Standard. A securityContext of the user's gets
 * those that it lacks, unless it lets the pod run as root. */
static void restrict_pod(json_t *pod, json_t *container) {
    if (!kl_at(pod, "securityContext"))
        json_object_set_new(pod, "securityContext",
                            json_pack("{si si si ss}", "runAsUser", USER, "runAsGroup", USER, "fsGroup", USER,
                                      "fsGroupChangePolicy", "OnRootMismatch"));
    json_t *context = kl_at(pod, "securityContext");
    if (!kl_integer_at(context, "runAsUser") && !json_is_true(kl_at(context, "runAsNonRoot"))) return;
    if (json_is_false(kl_at(context, "runAsNonRoot"))) return;
    json_object_update_missing_new(
        context, json_pack("{sb s{ss}}", "runAsNonRoot", true, "seccompProfile", "type", "RuntimeDefault"));
    json_object_set_new(
        container, "securityContext",
        json_pack("{sb s{s[s]}}", "allowPrivilegeEscalation", false, "capabilities", "drop", "ALL"));
}

/* Takes `source`. */
static void mount(json_t *pod, json_t *container, const char *name, json_t *source, const char *path) {
    json_t *volume = json_pack("{ss}", "name", name);
    json_object_update_new(volume, source);
    json_array_insert_new(kl_at(pod, "volumes"), 0, volume);
    json_array_insert_new(kl_at(container, "volumeMounts"), 0,
                          json_pack("{ss ss}", "name", name, "mountPath", path));
}

static bool is_in_bucket(const kl_training_job *job) {
    return kl_is_bucket_url(kl_training_job_out(job).text);
}

/* Kilter's own image has nowhere to keep what is fetched from a bucket. A user's command keeps its image's
 * folders, in which its libraries may expect to find their files. */
static void add_scratch(const kl_training_job *job, json_t *pod, json_t *container) {
    static const char path[] = "/kilter-scratch";
    mount(pod, container, "kilter-scratch", json_pack("{s{}}", "emptyDir"), path);
    add_variable(job, container, "XDG_CACHE_HOME", json_string(path));
    add_variable(job, container, "TMPDIR", json_string(path));
}

/* A container has only 64 MB there, and a DataLoader passes its batches through it. What is used of this one
 * counts against the container's memory. */
static void add_shared_memory(json_t *pod, json_t *container) {
    static const char path[] = "/dev/shm";
    size_t i;
    const json_t *given;
    json_array_foreach(kl_at(container, "volumeMounts"), i, given) {
        if (kl_is_at(given, "mountPath", path) || kl_is_at(given, "mountPath", "/dev/shm/")) return;
    }
    json_array_append_new(kl_at(pod, "volumes"),
                          json_pack("{ss s{ss}}", "name", "kilter-shm", "emptyDir", "medium", "Memory"));
    json_array_append_new(kl_at(container, "volumeMounts"),
                          json_pack("{ss ss}", "name", "kilter-shm", "mountPath", path));
}

kl_path kl_monitor_token_name(const kl_training_job *job) {
    if (!is_in_bucket(job) || !kl_at(job->spec, "serviceAccountName")) return (kl_path){""};
    return kl_path_of("%s-monitor", kl_unique_name(job).text);
}

/* Kubernetes mounts no token where a container has a mount already. With the keys named, the pod waits until
 * the Secret has been filled. */
static void use_monitor_token(const kl_training_job *job, json_t *pod, json_t *container) {
    static const char *const keys[] = {"token", "ca.crt", "namespace"};
    kl_path name = kl_monitor_token_name(job);
    if (!*name.text) return;
    json_t *items = json_array();
    for (size_t i = 0; i < KL_COUNT(keys); i++)
        json_array_append_new(items, json_pack("{ss ss}", "key", keys[i], "path", keys[i]));
    copy_field(pod, "serviceAccountName", job->spec);
    mount(pod, container, "kilter-token",
          json_pack("{s{ss so}}", "secret", "secretName", name.text, "items", items), TOKEN_MOUNT);
}

static void fill_own(const kl_training_job *job, kl_pod_role role, uint32_t workers, json_t *pod,
                     json_t *container) {
    add_variable(job, container, "KILTER_OUT", json_string(kl_training_job_out(job).text));
    add_variable(job, container, "KILTER_STORE", json_sprintf("k8s://%s", job->name));
    json_t *command = role == KL_POD_MASTER   ? master_command(job, workers)
                      : role == KL_POD_SERVER ? json_pack("[ss]", "kilter", "pserver")
                      : role == KL_POD_WORKER ? worker_command(job, container)
                                              : monitor_command(job, container);
    if (role == KL_POD_MASTER || role == KL_POD_SERVER) serve(job, role, container, command);
    json_object_set_new(container, "command", command);

    if (kl_at(job->spec, "volume"))
        mount(pod, container, "kilter-data", json_incref(kl_at(job->spec, "volume")), KL_DATA_MOUNT);
    if (is_in_bucket(job) && (role != KL_POD_WORKER || kl_at(job->spec, "train")))
        add_scratch(job, pod, container);
    if (role == KL_POD_WORKER) add_shared_memory(pod, container);
    if (role == KL_POD_MONITOR) use_monitor_token(job, pod, container);
    restrict_pod(pod, container);
    /* As process 1, a worker would ignore SIGTERM until it had a handler, and would have to reap orphans. */
    if (role == KL_POD_WORKER) json_object_set_new(pod, "shareProcessNamespace", json_true());
}

/* ---- Paddle's jobs, with EDL's commands, labels and variables */

static void add_paddle_variables(const kl_training_job *job, json_t *container) {
    const json_t *resources = kl_at(job->spec, "workers.resources");
    int64_t gpus = kl_requested_milli(resources, "nvidia.com/gpu") / 1000,
            cpus = (kl_requested_milli(resources, "cpu") + 999) / 1000;
    const json_t *paddle = job->paddle;
    add_variable(job, container, "PADDLE_JOB_NAME", json_string(job->name));
    add_variable(job, container, "TRAINERS", number_text(job->min_workers));
    add_variable(job, container, "PSERVERS", number_text(job->servers));
    add_variable(job, container, "ENTRY", json_string(kl_text_at(paddle, "entrypoint")));
    add_variable(job, container, "TOPOLOGY", json_string(kl_text_at(paddle, "entrypoint")));
    add_variable(job, container, "TRAINER_PACKAGE",
                 json_string(kl_at(paddle, "workspace") ? kl_text_at(paddle, "workspace") : "."));
    add_variable(job, container, "PADDLE_INIT_PORT", number_text(kl_integer_or(paddle, "port", 7164)));
    add_variable(job, container, "PADDLE_INIT_PORTS_NUM", number_text(kl_integer_or(paddle, "portsNum", 1)));
    add_variable(job, container, "PADDLE_INIT_PORTS_NUM_FOR_SPARSE",
                 number_text(kl_integer_or(paddle, "portsNumForSparse", 1)));
    add_variable(job, container, "PADDLE_INIT_NUM_GRADIENT_SERVERS", number_text(job->min_workers));
    add_variable(job, container, "PADDLE_INIT_NUM_PASSES", number_text(kl_integer_or(paddle, "passes", 1)));
    add_variable(job, container, "PADDLE_INIT_USE_GPU", number_text(gpus > 0));
    add_variable(job, container, "PADDLE_INIT_TRAINER_COUNT", number_text(gpus ? gpus : KL_MAX(cpus, 1)));
    add_variable(job, container, "NAMESPACE", pod_field("metadata.namespace"));
    add_variable(job, container, "POD_NAME", pod_field("metadata.name"));
    add_variable(job, container, "POD_IP", pod_field("status.podIP"));
}

/* A URL needs brackets around an IPv6 address and must have none around an IPv4 address, and only the pod
 * knows which it has. The job's image has a shell to choose with. One that has only etcd may not, so there
 * etcd advertises the name that holds in both families; the job's own clients never ask for it. */
static json_t *etcd_command(bool has_shell) {
    static const char script[] = "case $POD_IP in *:*) host=[$POD_IP] ;; *) host=$POD_IP ;; esac; "
                                 "exec etcd \"$@\" \"--advertise-client-urls=http://$host:2379\"";
    static const char *const flags[] = {
        ("--name=" KL_SIDECAR_ETCD_NAME), ("--data-dir=" ETCD_MOUNT "/data"),
        "--listen-client-urls=http://0.0.0.0:2379", /* Go listens on both families for this address. */
        /* Each change to the task queue is a write, and etcd would keep them all until it is full. */
        "--auto-compaction-mode=periodic", "--auto-compaction-retention=5m",
        "--bcrypt-cost=4", /* The password is random, so a slow hash would only delay each login. */
    };
    json_t *command = has_shell ? json_pack("[ssss]", "sh", "-c", script, "etcd")
                                : json_pack("[ss]", "etcd", "--advertise-client-urls=http://localhost:2379");
    for (size_t i = 0; i < KL_COUNT(flags); i++) json_array_append_new(command, json_string(flags[i]));
    return command;
}

/* etcd's data outlasts its container, but not its pod; the pservers' checkpoints have what a successor needs.
 * So no master waits for a lost node to release a volume or a lock, and etcd never waits for a network file
 * system. */
static void add_etcd(const kl_training_job *job, json_t *pod) {
    const json_t *image = kl_at(job->paddle, "etcdImage");
    json_t *etcd = json_pack("{ss ss so s[{ss so}] s[{ss ss}] ss}", "name", "etcd", "image",
                             json_string_value(image ? image : kl_at(job->spec, "image")), "command",
                             etcd_command(!image), "env", "name", "POD_IP", "valueFrom",
                             pod_field("status.podIP"), "volumeMounts", "name", "kilter-etcd", "mountPath",
                             ETCD_MOUNT, "terminationMessagePolicy", "FallbackToLogsOnError");
    copy_field(etcd, "imagePullPolicy", job->spec);
    json_array_append_new(kl_at(pod, "containers"), etcd);
    json_array_append_new(kl_at(pod, "volumes"), json_pack("{ss s{}}", "name", "kilter-etcd", "emptyDir"));
}

/* Only the job's own pods can then talk to its master, its pservers and its etcd. */
static void add_credentials(const kl_training_job *job, json_t *pod, json_t *container) {
    json_array_append_new(kl_at(pod, "volumes"), json_pack("{ss s{ss}}", "name", "kilter-secret", "secret",
                                                           "secretName", kl_unique_name(job).text));
    json_array_append_new(kl_at(container, "volumeMounts"),
                          json_pack("{ss ss}", "name", "kilter-secret", "mountPath", SECRET_MOUNT));
    add_variable(job, container, "KILTER_SECRET_FILE", json_string(SECRET_MOUNT "/" KL_SECRET_KEY));
    add_variable(job, container, "KILTER_ETCD_USER", json_string("root"));
    add_variable(job, container, "KILTER_ETCD_PASSWORD_FILE", json_string(SECRET_MOUNT "/" KL_PASSWORD_KEY));
    add_variable(job, container, "SECURE_ETCD", json_string("on"));
}

static void add_fault_tolerance(const kl_training_job *job, kl_pod_role role, json_t *pod,
                                json_t *container) {
    add_credentials(job, pod, container);
    if (role == KL_POD_MASTER) add_etcd(job, pod);
    if (role != KL_POD_SERVER) return;
    kl_path folder = kl_training_job_out(job);
    if (*folder.text) add_variable(job, container, "CHECKPOINT_PATH", json_string(folder.text));
    /* The task queue does not roll back with a pserver, so the training since its last checkpoint is lost for
     * good. */
    add_variable(job, container, "CHECKPOINT_INTERVAL", json_string("30s"));
}

static void fill_paddle(const kl_training_job *job, kl_pod_role role, json_t *labels, json_t *pod,
                        json_t *container) {
    static const struct {
        const char *label, *fault_tolerant, *plain, *version;
    } roles[] = {[KL_POD_MASTER] = {"paddle-job-master", "start_master", NULL, NULL},
                 [KL_POD_SERVER] = {"paddle-job-pserver", "start_new_pserver", "start_pserver", NULL},
                 [KL_POD_WORKER] = {"paddle-job", "start_new_trainer", "start_trainer", "v2"}};
    json_object_set_new(labels, roles[role].label, json_string(job->name));
    json_object_set_new(container, "command",
                        job->fault_tolerant
                            ? json_pack("[ss]", "paddle_k8s", roles[role].fault_tolerant)
                            : json_pack("[sss*]", "paddle_k8s", roles[role].plain, roles[role].version));
    add_paddle_variables(job, container);
    if (role == KL_POD_WORKER) copy_field(container, "workingDir", job->spec);
    if (job->fault_tolerant) add_fault_tolerance(job, role, pod, container);
    if (json_is_true(kl_at(job->paddle, "hostNetwork")))
        json_object_update_new(
            pod, json_pack("{sb ss}", "hostNetwork", true, "dnsPolicy", "ClusterFirstWithHostNet"));
}

/* ---- Both */

/* Spreads the pods over nodes, because a replica is of little use on the same node as the original. */
static json_t *spread(const kl_training_job *job, kl_pod_role role) {
    return json_pack("[{si ss ss s{so}}]", "maxSkew", 1, "topologyKey", "kubernetes.io/hostname",
                     "whenUnsatisfiable", "ScheduleAnyway", "labelSelector", "matchLabels",
                     kl_job_labels(job, kl_pod_role_name(role)));
}

static void place(const kl_training_job *job, kl_pod_role role, json_t *pod) {
    static const char *const fields[] = {"nodeSelector", "tolerations", "affinity"},
                             *const taints[] = {"node.kubernetes.io/not-ready",
                                                "node.kubernetes.io/unreachable"};
    for (size_t i = 0; i < KL_COUNT(fields); i++) {
        copy_field(pod, fields[i], job->spec);
        copy_field(pod, fields[i], kl_role_spec(job, role == KL_POD_MONITOR ? KL_POD_MASTER : role));
        if (role == KL_POD_MONITOR) copy_field(pod, fields[i], kl_at(job->spec, "master.template.spec"));
    }
    if (job->paddle) return;
    /* Kubernetes would wait five minutes before it replaced the pods of a lost node. */
    json_t *tolerations = copy_or_array(kl_at(pod, "tolerations"));
    for (size_t i = 0; i < KL_COUNT(taints); i++)
        json_array_append_new(tolerations,
                              json_pack("{ss ss ss si}", "key", taints[i], "operator", "Exists", "effect",
                                        "NoExecute", "tolerationSeconds", LOST_NODE_SECONDS));
    json_object_set_new(pod, "tolerations", tolerations);
    bool holds_copies = role == KL_POD_WORKER && !job->servers && job->replicas > 1;
    if (role == KL_POD_MASTER || role == KL_POD_SERVER || holds_copies)
        json_object_set_new(pod, "topologySpreadConstraints", spread(job, role));
}

json_t *kl_job_labels(const kl_training_job *job, const char *role) {
    return json_pack("{ss ss* ss}", KL_JOB_LABEL, job->name, KL_ROLE_LABEL, role, KL_REVISION_LABEL,
                     job->revision);
}

const char *kl_account_name(const kl_training_job *job, kl_pod_role role, kl_path *room) {
    if (role != KL_POD_MONITOR && kl_at(job->spec, "serviceAccountName"))
        return kl_text_at(job->spec, "serviceAccountName");
    snprintf(room->text, sizeof room->text, "%s-%s", job->name, role == KL_POD_MONITOR ? "monitor" : "job");
    return room->text;
}

/* Volcano takes the queue from the pods. Returns NULL if there are no annotations. */
static json_t *pod_annotations(const kl_training_job *job) {
    static const char key[] = "scheduling.volcano.sh/queue-name";
    json_t *annotations = json_pack("{sO*}", key, json_object_get(job->annotations, key));
    json_object_update(annotations, kl_at(job->spec, "podAnnotations"));
    if (json_object_size(annotations)) return annotations;
    json_decref(annotations);
    return NULL;
}

json_t *kl_pod_template(const kl_training_job *job, kl_pod_role role, uint32_t workers) {
    static const char *const pod_fields[] = {"imagePullSecrets", "priorityClassName",
                                             "runtimeClassName", "terminationGracePeriodSeconds",
                                             "securityContext",  "schedulerName"};
    kl_path account;
    json_t *pod = json_pack(
        "{ss ss sb s[{ss ss s[] so ss}] so}", "restartPolicy", role >= KL_POD_WORKER ? "Never" : "Always",
        "serviceAccountName", kl_account_name(job, role, &account), "enableServiceLinks", false, "containers",
        "name", kl_pod_role_name(role), "image", kl_text_at(job->spec, "image"), "env", "volumeMounts",
        copy_or_array(kl_at(job->spec, "volumeMounts")), "terminationMessagePolicy", "FallbackToLogsOnError",
        "volumes", copy_or_array(kl_at(job->spec, "volumes")));
    json_t *container = json_array_get(kl_at(pod, "containers"), 0), *labels = json_object();
    for (size_t i = 0; i < KL_COUNT(pod_fields); i++) copy_field(pod, pod_fields[i], job->spec);
    copy_field(container, "imagePullPolicy", job->spec);
    copy_field(container, "envFrom", job->spec);
    copy_field(container, "resources", kl_role_spec(job, role));
    if (job->paddle)
        fill_paddle(job, role, labels, pod, container);
    else
        fill_own(job, role, workers, pod, container);
    /* Otherwise each Python worker orders a set of strings in its own way, and they disagree. */
    if (role == KL_POD_WORKER) add_variable(job, container, "PYTHONHASHSEED", json_string("0"));
    /* The user's variables are spelt as in a pod's own file, so Kubernetes may expand them. */
    json_array_extend(kl_at(container, "env"), kl_at(job->spec, "env"));
    place(job, role, pod);
    json_object_update_missing(labels, kl_at(job->spec, "podLabels"));
    json_t *template = json_pack("{s{so so*} so}", "metadata", "labels", labels, "annotations",
                                 pod_annotations(job), "spec", pod);
    kl_template_merge(template, kl_at(kl_role_spec(job, role), "template"));
    json_object_update_new(kl_at(template, "metadata.labels"), kl_job_labels(job, kl_pod_role_name(role)));
    return template;
}
