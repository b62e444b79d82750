/* pod_watch.h: what the launcher needs to know of the pods that a selector matches. */
#ifndef KL_LAUNCH_POD_WATCH_H
#define KL_LAUNCH_POD_WATCH_H

#include "base/fs.h"
#include "base/util.h"
#include "kube/informer.h"

#define KL_RANK_ANNOTATION "kilter.dev/rank"

enum { KL_NO_INDEX = -1, KL_BAD_INDEX = INT32_MAX };

/* Its texts belong to the list, and are "" where the pod has none. */
typedef struct {
    const char *name, *uid, *ip, *created;
    const char *status;  /* Its phase, or "Terminating" once it is being deleted. */
    const json_t *owner; /* The reference to its controller, or NULL. */
    /* The rank that it asks for, by an annotation or as its index in an Indexed Job or a StatefulSet. */
    int index;
    const json_t *object;
} kl_pod;

/* A zeroed one is empty. */
typedef struct {
    KL_LIST(kl_pod) list; /* The pods are sorted by uid. */
    json_t *items;
} kl_pods;

/* Replaces the list with the API's `items`, which it keeps a reference to. */
kl_code kl_pods_set(kl_pods *pods, json_t *items, kl_error *err);
void kl_pods_free(kl_pods *pods);
/* Returns NULL if no pod has that uid. */
const kl_pod *kl_pods_find(const kl_pods *pods, const char *uid);
uint32_t kl_pods_count(const kl_pods *pods, const char *status);
/* Returns the pod in which this process runs, or NULL. */
const kl_pod *kl_pods_find_self(const kl_pods *pods);
/* Returns "; NAME is Pending (Unschedulable)" for the first few that do not run, or are not ready. */
kl_path kl_pods_describe_trouble(const kl_pods *pods, bool must_be_ready);

bool kl_pod_is(const kl_pod *pod, const char *status);
/* A live pod is Running, and has an address. */
bool kl_pod_is_live(const kl_pod *pod);
/* A pod is ready when each of its containers is. */
bool kl_pod_is_ready(const kl_pod *pod);
/* A crashed pod has Failed, and not because of an eviction, a preemption or a lost node. */
bool kl_pod_has_crashed(const kl_pod *pod);

/* Returns $NAMESPACE, or else the client's own namespace. */
const char *kl_pods_namespace(const kl_kube *kube);
kl_code kl_pods_list(kl_kube *kube, const char *selector, kl_pods *pods, kl_error *err);

/* Keeps `pods` up to date: by a watch or, where only listing is allowed, by a list each second. Set the first
 * three fields, which it borrows, and zero the rest. */
typedef struct {
    kl_kube *kube;
    const char *selector;
    const kl_log *log;

    kl_pods pods;
    bool changed;          /* Each new `pods` sets it, and the caller clears it. */
    kl_informer *informer; /* It is NULL before the first update, and while polling. */
    uint64_t poll_ms;      /* When to list next, or 0 if it does not poll. */
    kl_error failure;
} kl_pod_watch;

/* Returns KL_EAGAIN before the first list, KL_EINVAL if the server refuses, and KL_EUNAVAILABLE while the
 * server is away. */
kl_code kl_pod_watch_update(kl_pod_watch *watch, kl_error *err);
/* Returns a descriptor that becomes readable on a change, or -1. */
int kl_pod_watch_fd(const kl_pod_watch *watch);
void kl_pod_watch_close(kl_pod_watch *watch);

#endif
