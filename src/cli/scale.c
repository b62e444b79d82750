/* scale.c: `kilter scale`. */
#include "supervisor/scale.h"

#include "cli/k8s_job.h"
#include "cli/role_flags.h"

static const kl_help help = {
    "kilter scale DIR [--workers N] [--servers N]",
    "Resizes a running job, which trains on meanwhile and ends with the same model. It returns once the "
    "request is\n"
    "accepted; `kilter status` shows the processes come and go.\n"
    "For a job on Kubernetes, DIR is k8s://[NAMESPACE/]NAME.\n",
    "  kilter scale job --workers 8\n"
    "  kilter scale job --workers 3 --servers 1\n",
};

typedef struct {
    kl_size size;
    kl_kube_options kube;
} scale_settings;

static const kl_flag flags[] = {
    {"workers", KL_FLAG_U32, offsetof(scale_settings, size.workers), "N",
     "processes that compute gradients; 0 pauses the job, except on Kubernetes", 0, KL_MAX_WORKERS},
    {"servers", KL_FLAG_U32, offsetof(scale_settings, size.servers), "N",
     "parameter servers; with fewer than --replicas, each partition has as many copies as there are servers",
     0, KL_MAX_SERVERS},
    KL_KUBE_FLAGS(offsetof(scale_settings, kube)),
    {0},
};

static kl_code scale_in_folder(const char *folder, kl_size size, kl_error *err) {
    kl_storage storage;
    return kl_storage_open(&storage, folder, err) ? err->code : kl_scale_job(&storage, size, err);
}

static kl_code scale_on_cluster(const kl_job_client *remote, kl_size size, kl_error *err) {
    if (!size.workers || !size.servers)
        return kl_fail(err, KL_EINVAL, 0, "--%s must be at least 1 for a job on Kubernetes",
                       size.workers ? "servers" : "workers");
    return kl_job_client_scale(remote, size.workers == KL_UNCHANGED ? 0 : size.workers,
                               size.servers == KL_UNCHANGED ? 0 : size.servers, err);
}

static kl_code scale(const kl_strings *operands, const scale_settings *given, kl_error *err) {
    kl_size size = given->size;
    if (operands->count != 1)
        return kl_fail(err, KL_EINVAL, 0, "name one job folder: kilter scale DIR --workers N");
    if (size.workers == KL_UNCHANGED && size.servers == KL_UNCHANGED)
        return kl_fail(err, KL_EINVAL, 0, "give --workers, --servers or both");
    kl_path room;
    kl_job_client remote;
    kl_code rc = kl_cli_reach(operands->at[0], &given->kube, &room, &remote, err);
    if (!rc)
        rc = remote.kube ? scale_on_cluster(&remote, size, err) : scale_in_folder(operands->at[0], size, err);
    kl_kube_close(remote.kube);
    return rc;
}

int kl_command_scale(int argc, char **argv) {
    scale_settings given = {.size = {KL_UNCHANGED, KL_UNCHANGED}};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        scale(&arguments.operands, &given, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
