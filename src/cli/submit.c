/* submit.c: `kilter submit`. */
#include <stdio.h>

#include "base/yaml.h"
#include "cli/k8s_job.h"
#include "cli/role_commands.h"
#include "cli/train_flags.h"
#include "compat/edl/job_file.h"
#include "operator/manifests.h"
#include "operator/status.h"

enum { LOOK_MS = 1000, PROGRESS_MS = 10000 };

static const kl_help help = {
    "kilter submit FILE [flags]",
    "Runs the TrainingJob in FILE (- is standard input) on Kubernetes. EDL's files are accepted too.\n"
    "Submit it again to change it, or to resume it after a failure. `kilter status k8s://NAME` and\n"
    "`kilter scale k8s://NAME` work on it, and `kubectl delete tj NAME` leaves only its volume.\n",
    "  kilter submit job.yaml --wait\n"
    "  kilter submit job.yaml --dry-run | kubectl apply -f -\n",
};

typedef struct {
    kl_kube_options kube;
    const char *namespace;
    bool dry_run, wait;
} submit_settings;

#define AT(field) offsetof(submit_settings, field)

static const kl_flag flags[] = {
    {"wait", KL_FLAG_SWITCH, AT(wait), NULL, "show its progress until it ends; Ctrl-C leaves it running", 0,
     0},
    {"dry-run", KL_FLAG_SWITCH, AT(dry_run), NULL, "only print manifests, which run with no operator", 0, 0},
    {"namespace", KL_FLAG_TEXT, AT(namespace), "NAME", "default: the file's, or the context's", 0, 0},
    KL_KUBE_FLAGS(AT(kube)),
    {0},
};

/* Keeps only the fields that a user writes, so that the output of `kubectl get -o yaml` can be submitted
 * too. */
static json_t *own_resource(const json_t *document) {
    return json_pack("{ss ss s{sO* sO* sO* sO*} sO*}", "apiVersion", KL_TRAINING_API, "kind", "TrainingJob",
                     "metadata", "name", kl_at(document, "metadata.name"), "namespace",
                     kl_at(document, "metadata.namespace"), "labels", kl_at(document, "metadata.labels"),
                     "annotations", kl_at(document, "metadata.annotations"), "spec", kl_at(document, "spec"));
}

static kl_code find_resource(const json_t *documents, json_t **resource, kl_error *err) {
    json_t *document = json_array_get(documents, 0), *converted = NULL, *value;
    const char *key;
    if (json_array_size(documents) != 1)
        return kl_fail(err, KL_EINVAL, 0,
                       "it must hold one TrainingJob, but has %zu documents; kubectl apply takes several",
                       json_array_size(documents));
    if (!kl_is_edl_job(document) &&
        !(kl_is_at(document, "apiVersion", KL_TRAINING_API) && kl_is_at(document, "kind", "TrainingJob")))
        return kl_fail(err, KL_EINVAL, 0,
                       "it must have `apiVersion: " KL_TRAINING_API "` and `kind: TrainingJob`");
    json_object_foreach(document, key, value) {
        if (!strstr(" apiVersion kind metadata spec status ", kl_path_of(" %s ", key).text))
            return kl_fail(err, KL_EINVAL, 0, "'%.80s' is not expected at the top: indent it under spec",
                           key);
    }
    if (kl_is_edl_job(document) && kl_edl_convert(document, &kl_cli_log, &converted, err))
        return kl_error_code(err);
    *resource = own_resource(converted ? converted : document);
    json_decref(converted);
    return *resource ? KL_OK : kl_fail_memory(err);
}

/* Checks the flags here, so that a misspelt one is found before any pod starts. */
static kl_code check_train_flags(const json_t *words, kl_error *err) {
    kl_strings argv = {0};
    bool fits = true;
    size_t i;
    const json_t *word;
    json_array_foreach(words, i, word) fits &= kl_strings_add(&argv, json_string_value(word));
    kl_train_options options = kl_train_options_empty();
    kl_flag_group groups[KL_TRAIN_FLAG_GROUPS];
    kl_train_flag_groups(&options, NULL, groups);
    kl_arguments arguments = {0};
    kl_code rc = fits ? KL_OK : kl_fail_memory(err);
    if (!rc && kl_flags_parse(groups, KL_COUNT(groups), (int)argv.count, argv.at, &arguments, err))
        rc = kl_wrap(err, "spec.train takes the data and training flags of kilter train");
    for (size_t at = 0; !rc && at < arguments.operands.count; at++)
        if (kl_path_or_bucket_check(arguments.operands.at[at], err)) rc = kl_wrap(err, "spec.train");
    if (!rc && options.test_paths.count)
        kl_logf(&kl_cli_log,
                "warning: --test is measured only by kilter train: run that on the finished job's folder");
    options.paths = arguments.operands;
    kl_train_options_free(&options);
    kl_strings_free(&argv);
    return rc;
}

static kl_code check_args(const json_t *spec, const char *path,
                          kl_code (*check)(const kl_strings *, kl_error *), kl_error *err) {
    kl_strings words = {0};
    bool fits = true;
    size_t i;
    const json_t *word;
    json_array_foreach(kl_at(spec, path), i, word) fits &= kl_strings_add(&words, json_string_value(word));
    kl_code rc = fits ? check(&words, err) : kl_fail_memory(err);
    kl_strings_free(&words);
    return rc ? kl_wrap(err, "spec.%s", path) : KL_OK;
}

static kl_code read_job(const char *path, const char *namespace, json_t **resource, kl_training_job *job,
                        kl_error *err) {
    json_t *documents;
    if (kl_yaml_read(path, &documents, err)) return kl_error_code(err);
    kl_code rc = find_resource(documents, resource, err);
    json_decref(documents);
    if (!rc && namespace && kl_at(*resource, "metadata.namespace") &&
        !kl_is_at(*resource, "metadata.namespace", namespace))
        rc = kl_fail(err, KL_EINVAL, 0, "its namespace is not that of --namespace: leave one out");
    if (!rc && namespace)
        json_object_set_new(kl_at(*resource, "metadata"), "namespace", kl_json_text(namespace));
    if (!rc) rc = kl_training_job_read(*resource, job, err);
    if (!rc) rc = kl_training_job_check_volume(job, err);
    if (!rc && kl_at(job->spec, "train")) rc = check_train_flags(kl_at(job->spec, "train"), err);
    if (!rc) rc = check_args(job->spec, "master.args", kl_master_check_flags, err);
    if (!rc) rc = check_args(job->spec, "servers.args", kl_pserver_check_flags, err);
    return rc ? kl_wrap(err, "%s", path) : KL_OK;
}

static kl_code print_manifests(kl_training_job *job, kl_error *err) {
    if (kl_at(job->spec, "ttlSecondsAfterFinished"))
        kl_logf(&kl_cli_log, "warning: spec.ttlSecondsAfterFinished needs the operator; these objects stay "
                             "until you delete them");
    kl_training_job_make_unique(job);
    json_t *manifests = kl_manifests(job, job->most_workers);
    kl_buf text = {0};
    kl_code rc = manifests ? KL_OK : kl_fail_memory(err);
    for (size_t i = 0; !rc && i < json_array_size(manifests); i++)
        rc = kl_yaml_write(json_array_get(manifests, i), &text, err);
    if (!rc && text.size) fwrite(text.data, 1, text.size, stdout);
    kl_buf_free(&text);
    json_decref(manifests);
    return rc;
}

static kl_code follow(const kl_job_client *remote, kl_error *err) {
    kl_path said = {""};
    for (uint64_t said_ms = 0;; kl_sleep_ms(LOOK_MS)) {
        json_t *status;
        kl_code rc = kl_job_client_status(remote, &status, err);
        if (rc && rc != KL_EUNAVAILABLE) return rc;
        const json_t *job_status = kl_at(status, "kubernetes");
        kl_path line = rc ? kl_path_of("%s; still trying", err->text) : kl_training_status_line(job_status),
                gist = kl_path_of("%s %s %s", kl_text_at(job_status, "phase"),
                                  kl_text_at(job_status, "workers"), kl_text_at(job_status, "reason"));
        bool ended = kl_has_ended(job_status), failed = kl_is_at(job_status, "phase", "Failed");
        json_decref(status);
        if (failed) return kl_fail(err, KL_EFAILED, 0, "%s", line.text);
        if (ended) {
            kl_cli_print("%s", line.text);
            return KL_OK;
        }
        if (!strcmp(gist.text, said.text) && kl_now_ms() - said_ms < PROGRESS_MS) continue;
        kl_logf(&kl_cli_log, "%s", line.text);
        said = gist;
        said_ms = kl_now_ms();
    }
}

static kl_code send_job(const submit_settings *given, const json_t *resource, const kl_training_job *job,
                        kl_error *err) {
    kl_job_client remote = {.name = job->name};
    const char *outcome;
    if (kl_kube_open(&given->kube, -1, &remote.kube, err)) return kl_error_code(err);
    remote.namespace = *job->namespace ? job->namespace : kl_kube_namespace(remote.kube);
    kl_code rc = kl_job_client_submit(&remote, resource, &outcome, err);
    if (!rc) kl_cli_print("k8s://%s/%s %s", remote.namespace, remote.name, outcome);
    fflush(stdout);
    if (!rc && given->wait) rc = follow(&remote, err);
    kl_kube_close(remote.kube);
    return rc;
}

static kl_code submit(const submit_settings *given, const kl_strings *operands, kl_error *err) {
    if (operands->count != 1) return kl_fail(err, KL_EINVAL, 0, "name one file: kilter submit job.yaml");
    if (given->dry_run && (given->wait || given->kube.kubeconfig || given->kube.context))
        return kl_fail(err, KL_EINVAL, 0,
                       "--dry-run contacts no cluster, so it takes no --wait, --kubeconfig or --context");
    json_t *resource = NULL;
    kl_training_job job;
    kl_code rc = read_job(operands->at[0], given->namespace, &resource, &job, err);
    if (!rc) rc = given->dry_run ? print_manifests(&job, err) : send_job(given, resource, &job, err);
    json_decref(resource);
    return rc;
}

int kl_command_submit(int argc, char **argv) {
    submit_settings given = {0};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        submit(&given, &arguments.operands, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
