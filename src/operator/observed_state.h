/* observed_state.h: the objects of one job, as last read from the cluster. */
#ifndef KL_OPERATOR_OBSERVED_STATE_H
#define KL_OPERATOR_OBSERVED_STATE_H

#include "kube/api_client.h"
#include "operator/training_job.h"

/* Zeroed is empty. It owns a reference to each value, any of which may be NULL or of another revision. */
typedef struct {
    json_t *record;
    json_t *workloads[KL_POD_ROLES];
    json_t *pods, *events; /* These are arrays. The events are warnings, and may be about any object. */
} kl_observed;

void kl_observed_free(kl_observed *observed);

static inline bool kl_is_current(const kl_training_job *job, const json_t *object) {
    return !strcmp(kl_label_of(object, KL_REVISION_LABEL), job->revision);
}
/* Returns KL_POD_ROLES if the object has no role. */
kl_pod_role kl_role_of(const json_t *object);

/* Parses the record's "report" or "outcome". The caller owns the result, which is NULL if this revision has
 * none. */
json_t *kl_observed_recorded(const kl_training_job *job, const kl_observed *observed, const char *key);
/* Returns how many workers Kubernetes has been asked for, or 0 if it has not been asked yet. */
uint32_t kl_observed_workers(const kl_training_job *job, const kl_observed *observed);

/* Returns whether the job is suspended, by its file or by a queue that has not admitted its workers. */
bool kl_is_held(const kl_training_job *job, const kl_observed *observed);

/* Reads the workloads anew. */
kl_code kl_observed_fetch_workloads(kl_kube *kube, const kl_training_job *job, kl_observed *observed,
                                    kl_error *err);

#endif
