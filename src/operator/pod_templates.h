/* pod_templates.h: the pod of each of a job's roles. No I/O. */
#ifndef KL_OPERATOR_POD_TEMPLATES_H
#define KL_OPERATOR_POD_TEMPLATES_H

#include "operator/training_job.h"

/* These are the keys of a fault-tolerant Paddle job's Secret, whose name is kl_unique_name. */
#define KL_SECRET_KEY "secret"
#define KL_PASSWORD_KEY "etcd-password"
/* An etcd with this --name declares that it serves one job alone, so that job's master may empty it. */
#define KL_SIDECAR_ETCD_NAME "kilter-sidecar"

/* With this variable set, a master or a server waits to be stopped once the job is done. Its ReplicaSet would
 * otherwise start it again, and Kubernetes would forget what it printed. */
#define KL_LINGER_VARIABLE "KILTER_LINGER"
enum { KL_POD_HTTP_PORT = 8080 };

/* The caller owns what these return. */
json_t *kl_pod_template(const kl_training_job *job, kl_pod_role role, uint32_t workers);
json_t *kl_job_labels(const kl_training_job *job, const char *role); /* `role` may be NULL */

/* Returns the service account that has that role's rights. Unless the user named it, the text lies in `room`.
 */
const char *kl_account_name(const kl_training_job *job, kl_pod_role role, kl_path *room);
/* A cloud lets a pod into a bucket by its account, so the monitor's pod may have to run under the user's. The
 * workers share that account and must not get the monitor's rights, so the monitor then calls the API with a
 * token of its own account. Returns the name of that token's Secret, or "" if the job needs none. */
kl_path kl_monitor_token_name(const kl_training_job *job);

#endif
