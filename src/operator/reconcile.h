/* reconcile.h: the writes that bring a job's objects to what its spec and its status ask for. */
#ifndef KL_OPERATOR_RECONCILE_H
#define KL_OPERATOR_RECONCILE_H

#include "base/util.h"
#include "operator/observed_state.h"

typedef struct {
    /* A create is idempotent: if the job has that object from an earlier revision, it is patched. */
    kl_kube_verb verb;
    const char *api, *resource, *subresource;
    kl_path name;
    json_t *body;
} kl_object_write;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_object_write) list;
    bool stops_pods; /* The job is ending, and its pods' output should be saved before the writes are made. */
    uint32_t replaced_pods;
    bool failed; /* Memory ran out while the list was built. */
} kl_object_writes;

/* The kl_plan functions do no I/O. They append to `changes`. */

/* Removes the workloads of earlier revisions. */
void kl_plan_clearing(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes);
/* Makes the workers' Job fail. A Job that has not ended keeps each lost pod until that has a replacement, and
 * a namespace that is being deleted waits for its pods before it deletes its Jobs. Without this, neither
 * would finish. */
void kl_plan_abandoning(const kl_observed *observed, kl_object_writes *changes);
/* Has the lost pods of the job's Jobs replaced at once, and ends the pods whose sidecar outlives a crash. */
void kl_plan_replacing(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes);
/* Sets the numbers of masters and servers, which are 0 while the workers' Job is suspended. */
void kl_plan_servers(const kl_training_job *job, const kl_observed *observed, kl_object_writes *changes);
/* Records an outcome, and stops the pods that a job in this status no longer needs. */
void kl_plan_termination(const kl_training_job *job, const kl_observed *observed, const json_t *status,
                         kl_object_writes *changes);
/* Plans every write that is due, for a job that is to have that many workers. */
void kl_plan_changes(const kl_training_job *job, const kl_observed *observed, const json_t *status,
                     uint32_t workers, kl_object_writes *changes);
/* Sets a key of the record's data, unless the record has changed since it was observed. */
void kl_plan_recording(const kl_observed *observed, const char *key, const json_t *value,
                       kl_object_writes *changes);

/* Returns KL_EINVAL for a job that must not be started. A job whose objects exist already always passes. */
kl_code kl_check_startable(const kl_training_job *job, const kl_observed *observed, kl_error *err);

/* Makes the writes in order, up to the first failure, and frees them. Returns KL_EAGAIN if what was observed
 * is out of date, KL_ECONFLICT if a name belongs to something else, and KL_EDATA if Kubernetes finds an
 * object invalid. */
kl_code kl_object_writes_make(kl_kube *kube, const kl_training_job *job, kl_object_writes *changes,
                              kl_error *err);
void kl_object_writes_free(kl_object_writes *changes);

#endif
