/* k8s_job.h: a job on Kubernetes, which commands name as k8s://[NAMESPACE/]NAME in place of a folder. */
#ifndef KL_CLI_K8S_JOB_H
#define KL_CLI_K8S_JOB_H

#include "base/fs.h"
#include "cli/common.h"
#include "operator/job_client.h"

/* `at` is the offset of a kl_kube_options in the command's settings. */
/* clang-format off */
#define KL_KUBE_FLAGS(at) \
    {"kubeconfig", KL_FLAG_TEXT, (at) + offsetof(kl_kube_options, kubeconfig), "FILE", \
     "default: $KUBECONFIG, the pod's own account, or ~/.kube/config", 0, 0}, \
    {"context", KL_FLAG_TEXT, (at) + offsetof(kl_kube_options, context), "NAME", "of the kubeconfig (default: its current one)", 0, 0}
/* clang-format on */

/* Opens a client for `job` if it is a k8s:// name; for a folder, remote->kube is NULL. The names in *remote
 * point into `room`. The caller closes remote->kube, even after a failure. */
kl_code kl_cli_reach(const char *job, const kl_kube_options *options, kl_path *room, kl_job_client *remote,
                     kl_error *err);
/* Refuses a k8s:// name, for a command that has to read the job's files. */
kl_code kl_cli_need_folder(const char *job, kl_error *err);
/* Prints what Kubernetes adds to a job's status. Prints nothing for a job that is not on a cluster. */
void kl_cli_cluster_explain(const json_t *status);

#endif
