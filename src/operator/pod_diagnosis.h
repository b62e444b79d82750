/* pod_diagnosis.h: what is wrong with a pod, in words. No I/O. */
#ifndef KL_OPERATOR_POD_DIAGNOSIS_H
#define KL_OPERATOR_POD_DIAGNOSIS_H

#include "operator/training_job.h"

/* Zeroed is none. */
typedef struct {
    char reason[64], message[768];
} kl_pod_diagnosis;

/* Does nothing if it has a reason already, so the worst goes first. */
void kl_pod_diagnosis_note(kl_pod_diagnosis *trouble, const char *reason, const char *fmt, ...)
    KL_PRINTF(3, 4);

/* Running, on a node that answers, and not being deleted. */
bool kl_pod_is_working(const json_t *pod);

typedef struct {
    const json_t *pod; /* NULL if there was none */
    const json_t *end; /* the container's "terminated" */
    int64_t began_s, ended_s;
    uint32_t count; /* of the container's runs that have ended, this one included */
    bool restarted; /* it runs again */
    /* It exited with 143, as on SIGTERM, though Kubernetes was not stopping it. Somebody may have meant to.
     */
    bool stopped;
} kl_crash;

/* The pod's last crash. To be deleted, evicted or preempted, or to lose its node, is none. */
kl_crash kl_pod_crash(const json_t *pod);
void kl_pod_diagnosis_note_crash(kl_pod_diagnosis *trouble, const kl_crash *crash);
/* Why a pod has not started, if that is known and more than a matter of time. */
void kl_pod_diagnosis_note_delay(kl_pod_diagnosis *trouble, const json_t *pod, const json_t *events);
/* The newest of the events about that object; NULL if there is none. */
const json_t *kl_newest_event(const json_t *events, const json_t *object);

#endif
