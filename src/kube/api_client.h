/* api_client.h: a client of the Kubernetes API, whose objects are Jansson values. One thread at a time may
 * use a client.
 *
 * A call blocks for at most the client's `patience_ms`, plus the time that a credential plugin takes. It is
 * retried where that is safe: after a 429, after a 401 with fresh credentials, and when the server is
 * unreachable, unless it is a write that the server may have seen.
 *
 * Errors name the request. KL_ENOTFOUND is a 404. KL_ECONFLICT is a 409: the object exists already, or its
 * resourceVersion has changed. KL_EINVAL is any other refusal (see kl_kube_status), or a bad configuration.
 * KL_EUNAVAILABLE means no answer, a 5xx, a server that is not ready, or cancellation; a write may then have
 * happened. */
#ifndef KL_KUBE_API_CLIENT_H
#define KL_KUBE_API_CLIENT_H

#include "kube/kubeconfig.h"

typedef struct kl_kube kl_kube;

/* Reads the configuration, and contacts nothing yet. Every wait fails at once while cancel_fd is readable
 * (-1: never). The caller owns *out, which is NULL on failure. */
kl_code kl_kube_open(const kl_kube_options *options, int cancel_fd, kl_kube **out, kl_error *err);
/* Opens another client with the same credentials, for use by another thread. Either may be closed first. */
kl_code kl_kube_clone(kl_kube *kube, int cancel_fd, kl_kube **out, kl_error *err);
void kl_kube_close(kl_kube *kube); /* accepts NULL */
/* Returns the pod's or the context's namespace, or else "default". */
const char *kl_kube_namespace(const kl_kube *kube);
/* Returns the HTTP status of the last call, or 0 if it got no reply. */
int kl_kube_status(const kl_kube *kube);

typedef enum { KL_KUBE_OTHER, KL_KUBE_DENIED, KL_KUBE_NO_NAMESPACE } kl_kube_cause;
/* After a call that failed with the status 403 or 404, this tells whether RBAC denied it or its namespace is
 * absent. */
kl_kube_cause kl_kube_last_cause(const kl_kube *kube);

/* A target is an object or a collection. Fields that do not apply are NULL. The client escapes all but
 * `query`. */
typedef struct {
    const char *api;         /* "v1", "batch/v1" */
    const char *resource;    /* "pods" */
    const char *namespace;   /* NULL means every namespace, or a resource that has none. */
    const char *name;        /* NULL means the collection. */
    const char *subresource; /* "status", "scale", "log" */
    const char *labels;      /* This and `fields` are selectors, as kubectl takes them. */
    const char *fields;
    const char *query; /* "dryRun=All&fieldManager=kilter" */
} kl_kube_target;

typedef enum {
    KL_KUBE_GET,
    KL_KUBE_CREATE, /* The target is the collection. */
    KL_KUBE_UPDATE,
    KL_KUBE_MERGE_PATCH,
    KL_KUBE_JSON_PATCH,
    KL_KUBE_STRATEGIC_PATCH,
    KL_KUBE_APPLY,  /* Server-side apply needs a fieldManager in the query. */
    KL_KUBE_DELETE, /* The body, if any, is a DeleteOptions. */
} kl_kube_verb;

/* Borrows `body`, which may be NULL. The caller owns *reply, which is NULL on failure; `reply` may be NULL.
 */
kl_code kl_kube_call(kl_kube *kube, kl_kube_verb verb, const kl_kube_target *target, const json_t *body,
                     json_t **reply, kl_error *err);
/* Appends a reply that is not JSON, such as a pod's log, to `out`. */
kl_code kl_kube_get_text(kl_kube *kube, const kl_kube_target *target, kl_buf *out, kl_error *err);
/* Reads every page into one list with all the "items". The caller owns *list, which is NULL on failure. */
kl_code kl_kube_list(kl_kube *kube, const kl_kube_target *target, json_t **list, kl_error *err);

/* Returns once the server has accepted a watch of the collection, which it will end after duration_s. The
 * client's next call ends it too. */
kl_code kl_kube_watch(kl_kube *kube, const kl_kube_target *target, const char *version, uint32_t duration_s,
                      kl_error *err);
/* The caller owns *event, which is NULL on failure and at the orderly end of the watch. */
kl_code kl_kube_next_event(kl_kube *kube, uint64_t deadline_ms, json_t **event, kl_error *err);

/* Sleeps for a random half to all of *pause_ms, and doubles that up to a few seconds. Returns false if
 * cancelled. */
bool kl_kube_back_off(const kl_kube *kube, uint32_t *pause_ms);

#endif
