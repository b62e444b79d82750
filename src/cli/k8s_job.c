#include "cli/k8s_job.h"

#include <string.h>

#include "kube/object_fields.h"

#define SCHEME "k8s://"

static bool is_on_cluster(const char *job) { return !strncmp(job, SCHEME, strlen(SCHEME)); }

kl_code kl_cli_need_folder(const char *job, kl_error *err) {
    if (!is_on_cluster(job)) return kl_path_or_bucket_check(job, err);
    return kl_fail(
        err, KL_EINVAL, 0,
        "this command needs the job's folder, not %s: run it in a pod that mounts the job's volume, "
        "or fetch the folder with kubectl cp",
        job);
}

kl_code kl_cli_reach(const char *job, const kl_kube_options *options, kl_path *room, kl_job_client *remote,
                     kl_error *err) {
    *remote = (kl_job_client){0};
    if (!is_on_cluster(job))
        return options->kubeconfig || options->context
                   ? kl_fail(err, KL_EINVAL, 0,
                             "--kubeconfig and --context are for a job named as k8s://NAME")
                   : kl_path_or_bucket_check(job, err);
    *room = kl_path_of("%s", job + strlen(SCHEME));
    char *slash = strchr(room->text, '/');
    *remote = (kl_job_client){.name = slash ? slash + 1 : room->text};
    if (!*remote->name || slash == room->text || strchr(remote->name, '/'))
        return kl_fail(err, KL_EINVAL, 0, "%s names no job: write k8s://NAME or k8s://NAMESPACE/NAME", job);
    if (kl_kube_open(options, -1, &remote->kube, err)) return err->code;
    if (slash) *slash = 0;
    remote->namespace = slash ? room->text : kl_kube_namespace(remote->kube);
    return KL_OK;
}

void kl_cli_cluster_explain(const json_t *status) {
    const json_t *job_status = kl_at(status, "kubernetes");
    if (kl_at(status, "report_age_seconds"))
        kl_cli_print("these figures are %lld s old%s", (long long)kl_integer_at(status, "report_age_seconds"),
                     kl_is_at(status, "state", "unknown") ? ", and the job's monitor is not renewing them"
                                                          : "");
    if (kl_at(job_status, "workers")) kl_cli_print("workers: %s running", kl_text_at(job_status, "workers"));
    /* The rest of the status already reports an error, a wait and failing checkpoints. */
    if (kl_at(job_status, "reason") && !kl_at(status, "error") &&
        !kl_is_at(job_status, "reason", "Waiting") && !kl_is_at(job_status, "reason", "CheckpointsFailing"))
        kl_cli_print("%s: %s", kl_text_at(job_status, "reason"), kl_text_at(job_status, "message"));
}
