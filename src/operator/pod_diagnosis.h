/* pod_diagnosis.h: what is wrong with a pod, in words. No I/O. */
#ifndef KL_OPERATOR_POD_DIAGNOSIS_H
#define KL_OPERATOR_POD_DIAGNOSIS_H

#include "operator/training_job.h"

/* A zeroed diagnosis means that nothing is wrong. */
typedef struct {
    char reason[64], message[768];
} kl_pod_diagnosis;

/* Does nothing if the diagnosis has a reason already, so callers note the worst problem first. */
void kl_pod_diagnosis_note(kl_pod_diagnosis *diagnosis, const char *reason, const char *fmt, ...)
    KL_PRINTF(3, 4);

/* Borrows the status of the container that runs the pod's role, or returns NULL if it has none yet. Others
 * may have been injected beside it. */
const json_t *kl_main_container(const json_t *pod);
/* Returns whether that container is running, on a node that answers, in a pod that is not being deleted. */
bool kl_pod_is_working(const json_t *pod);
/* Returns whether that container has exited with 0, though a sidecar may still run. */
bool kl_pod_has_succeeded(const json_t *pod);
/* Returns whether the pod was deleted, evicted or preempted through no fault of its own. */
bool kl_pod_was_disrupted(const json_t *pod);

typedef struct {
    const json_t *pod; /* This is NULL if there was no crash. */
    const json_t *end; /* This is the container's "terminated" state, and may be NULL after an eviction. */
    const char *init_container; /* This is its name if it was an init container, and otherwise NULL. */
    int64_t began_s, ended_s;
    uint32_t count; /* This counts the container's runs that have ended, with this one. */
    bool restarted; /* The container is running again. */
    /* It exited with 143, as on SIGTERM, though Kubernetes was not stopping it. Somebody may have stopped it
     * on purpose. */
    bool stopped;
} kl_crash;

/* Returns the pod's last crash. Deletion, eviction, preemption and the loss of its node are not crashes,
 * except for an eviction for exceeding the pod's own limit on storage. */
kl_crash kl_pod_crash(const json_t *pod);
void kl_pod_diagnosis_note_crash(kl_pod_diagnosis *diagnosis, const kl_crash *crash);
/* Notes why a pod has not started, if that is known and is more than a matter of time. */
void kl_pod_diagnosis_note_delay(kl_pod_diagnosis *diagnosis, const json_t *pod, const json_t *events);
/* Borrows the newest event about that object, or returns NULL if there is none. */
const json_t *kl_newest_event(const json_t *events, const json_t *object);

#endif
