/* pod_watch.h: what the launcher needs to know of the pods that a selector matches. */
#ifndef KL_LAUNCH_POD_WATCH_H
#define KL_LAUNCH_POD_WATCH_H

#include "base/util.h"
#include "kube/informer.h"

#define KL_RANK_ANNOTATION "kilter.dev/rank"

enum { KL_NO_INDEX = -1, KL_BAD_INDEX = INT32_MAX };

/* Its texts belong to the list, and are "" where the pod has none. */
typedef struct {
    const char *name, *uid, *ip, *created;
    const char *status;  /* its phase, or "Terminating" once it is being deleted */
    const json_t *owner; /* the reference to its controller, or NULL */
    int index; /* the rank that it asks for: by annotation, or as an Indexed Job's or StatefulSet's */
    const json_t *object;
} kl_pod;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_pod) list; /* by uid */
    json_t *items;
} kl_pods;

/* Replaces the list with the API's `items`, which it keeps a reference to. */
kl_code kl_pods_set(kl_pods *pods, json_t *items, kl_error *err);
void kl_pods_free(kl_pods *pods);
const kl_pod *kl_pods_find(const kl_pods *pods, const char *uid); /* or NULL */
uint32_t kl_pods_count(const kl_pods *pods, const char *status);
/* The pod in which this process runs, or NULL. */
const kl_pod *kl_pods_find_self(const kl_pods *pods);
/* Appends "; NAME is Pending (Unschedulable)" for the first few that do not run, or are not ready. */
void kl_pods_describe_trouble(const kl_pods *pods, bool must_be_ready, kl_buf *out);

bool kl_pod_is(const kl_pod *pod, const char *status);
bool kl_pod_is_live(const kl_pod *pod);     /* Running, with an address */
bool kl_pod_is_ready(const kl_pod *pod);    /* each of its containers */
bool kl_pod_has_crashed(const kl_pod *pod); /* Failed, and not by an eviction, a preemption or a lost node */

/* $NAMESPACE, else the client's own. */
const char *kl_pods_namespace(const kl_kube *kube);
kl_code kl_pods_list(kl_kube *kube, const char *selector, kl_pods *pods, kl_error *err);

/* Keeps `pods` up to date: by a watch or, where only listing is allowed, by a list each second. Set the first
 * three fields, which it borrows, and zero the rest. */
typedef struct {
    kl_kube *kube;
    const char *selector;
    const kl_log *log;

    kl_pods pods;
    bool changed;          /* set with each new `pods`; the caller clears it */
    kl_informer *informer; /* NULL before the first update, and while it polls */
    uint64_t poll_ms;      /* when to list next; 0 unless it polls */
    kl_error failure;
} kl_pod_watch;

/* KL_EAGAIN before the first list, KL_EINVAL if the server refuses, KL_EUNAVAILABLE while it is away. */
kl_code kl_pod_watch_update(kl_pod_watch *watch, kl_error *err);
int kl_pod_watch_fd(const kl_pod_watch *watch); /* readable when there is news; -1 if none is */
void kl_pod_watch_close(kl_pod_watch *watch);

#endif
