/* job_client.h: submits, inspects and scales a job on a cluster, entirely through the API server. */
#ifndef KL_OPERATOR_JOB_CLIENT_H
#define KL_OPERATOR_JOB_CLIENT_H

#include "base/fs.h"
#include "kube/api_client.h"

typedef struct {
    kl_kube *kube;
    const char *namespace, *name;
} kl_job_client;

/* Creates the TrainingJob, or gives it this spec; one that has failed then starts again. *outcome is
 * "created", "updated", "restarted" or "unchanged". */
kl_code kl_job_client_submit(const kl_job_client *remote, const json_t *resource, const char **outcome,
                             kl_error *err);

/* These also serve a job that was made from `submit --dry-run`. */

/* Returns the master's last report, if any. Its field "kubernetes" has the status of status.h, and "state"
 * and "error" are made to match that. "report_age_seconds" says how old it is. The caller owns *out, which is
 * NULL on failure. */
kl_code kl_job_client_status(const kl_job_client *remote, json_t **out, kl_error *err);
/* Returns an object that maps the name of each of the job's pods to its "role", and its "output" or the
 * "error" that kept that from being read. It includes the pods that the job's end removed. `role` may be NULL
 * for all, and `lines` is as for kl_pod_output_read. The caller owns *out, also after a failure. */
kl_code kl_job_client_output(const kl_job_client *remote, const char *role, uint32_t lines, json_t **out,
                             kl_error *err);
/* Names a running master's pod. Any of them serves the live page. */
kl_code kl_job_client_master(const kl_job_client *remote, kl_path *pod, kl_error *err);
/* A count of 0 stays as it is. */
kl_code kl_job_client_scale(const kl_job_client *remote, uint32_t workers, uint32_t servers, kl_error *err);

#endif
