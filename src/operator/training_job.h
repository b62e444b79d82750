/* training_job.h: a TrainingJob, checked, and the names of what is made for it.
 *
 * A job is a ReplicaSet of masters, one of servers, a Job of workers, a Job that monitors them, and a
 * ConfigMap, its *record*, which holds its spec, the master's last report and, at last, its outcome. */
#ifndef KL_OPERATOR_TRAINING_JOB_H
#define KL_OPERATOR_TRAINING_JOB_H

#include "base/fs.h"
#include "kube/object_fields.h"

#define KL_TRAINING_API "kilter.dev/v1alpha1"
#define KL_JOB_LABEL "kilter.dev/job"
#define KL_ROLE_LABEL "kilter.dev/role"
#define KL_REVISION_LABEL "kilter.dev/revision"
#define KL_FOLDER_ANNOTATION "kilter.dev/folder" /* On the Lease, it says whose store that is. */
#define KL_QUEUE_LABEL "kueue.x-k8s.io/queue-name"
#define KL_ATTEMPT_ANNOTATION "kilter.dev/attempt" /* A new value restarts the job's pods. */

typedef enum { KL_POD_MASTER, KL_POD_SERVER, KL_POD_WORKER, KL_POD_MONITOR, KL_POD_ROLES } kl_pod_role;

/* It borrows from the resource that it was read from. */
typedef struct {
    const char *name, *namespace;       /* The namespace may be "". */
    const char *uid;                    /* This is "" for a job that no operator runs. */
    const json_t *spec, *paddle;        /* `paddle` is NULL for Kilter's own jobs. */
    const json_t *labels, *annotations; /* These are the TrainingJob's own, and may be NULL. */
    bool suspended;
    bool queued; /* Kueue admits its Jobs, and decides how many workers of a range it gets. */
    uint32_t min_workers;
    /* The operator chooses in this range. It is one number unless the job is elastic. */
    uint32_t fewest_workers, most_workers;
    uint32_t servers; /* This is 0 for all-reduce. */
    uint32_t replicas, retries;
    bool fault_tolerant; /* It is a Paddle job with a master, an etcd and Kilter's pservers. */
    char revision[17];   /* This hashes the part of the spec that cannot change while the pods run. */
} kl_training_job;

/* Returns KL_EINVAL, and names the field, for an invalid job. The name, namespace, uid and revision are set
 * even then. */
kl_code kl_training_job_read(const json_t *resource, kl_training_job *job, kl_error *err);
/* Returns KL_EINVAL if a fault-tolerant Paddle job has no volume for its checkpoints. Only a job that has yet
 * to start is checked, so that one that runs already is left alone. */
kl_code kl_training_job_check_volume(const kl_training_job *job, kl_error *err);
/* Reads the job that a record describes. The caller owns *resource, from which the job borrows, even on
 * failure. */
kl_code kl_training_job_recall(const json_t *record, json_t **resource, kl_training_job *job, kl_error *err);

/* Call this for a job with no uid, before its manifests are made. Paddle's processes cannot tell whether a
 * checkpoint is of their own job, so each set of manifests gets its own revision, and with it its own
 * folder. */
void kl_training_job_make_unique(kl_training_job *job);

/* Returns "NAME-ID". That stays the same when the job is submitted again, but a later job of that name gets
 * another. */
kl_path kl_unique_name(const kl_training_job *job);

const char *kl_pod_role_name(kl_pod_role role);
kl_path kl_workload_name(const kl_training_job *job, kl_pod_role role);
/* Returns how many pods of that role the job has while it runs with that many workers. */
uint32_t kl_pods_wanted(const kl_training_job *job, kl_pod_role role, uint32_t workers);
/* Returns the name of that role's part of the spec, such as "servers". */
const char *kl_role_field(kl_pod_role role);
/* Borrows that part, which may be NULL. */
const json_t *kl_role_spec(const kl_training_job *job, kl_pod_role role);

#define KL_DATA_MOUNT "/data"
/* Returns the job's folder. For a fault-tolerant Paddle job that is where the checkpoints go, and it is empty
 * if there is no volume for them. */
kl_path kl_training_job_out(const kl_training_job *job);
/* A worker leaves a file of this name, followed by its pod's name, in the job's folder when its training loop
 * has ended (job/supervisor_link.h). */
#define KL_FINISH_MARK "/.finished-"

#endif
