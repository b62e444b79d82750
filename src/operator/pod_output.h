/* pod_output.h: what a job's pods have printed. Kubernetes forgets that with the pod, so the last lines of
 * those that the job's end removes are kept in a ConfigMap, under each pod's name. */
#ifndef KL_OPERATOR_POD_OUTPUT_H
#define KL_OPERATOR_POD_OUTPUT_H

#include "operator/observed_state.h"

/* Appends the output of Kilter's container, after that of its last run if it was restarted. `lines` limits
 * each run, and 0 means all. */
kl_code kl_pod_output_read(kl_kube *kube, const json_t *pod, uint32_t lines, kl_buf *out, kl_error *err);
/* Returns the output's last bytes as a JSON string, which the caller owns. It changes the buffer. */
json_t *kl_pod_output_text(kl_buf *output, size_t most_bytes);
/* Keeps the last lines of the pods that have not ended. A job must end anyway, so a failure is only logged.
 */
void kl_pod_output_save(kl_kube *kube, const kl_training_job *job, const kl_observed *observed,
                        const kl_log *log);

#endif
