/* api_client.h: a client of the Kubernetes API. One thread at a time per client. Objects are Jansson values.
 *
 * A call blocks for the client's patience at most, and for a kubeconfig's plugin. It is repeated where that
 * is safe: after a 429, with fresh credentials after a 401, and when the server is away unless it is a write
 * that the server may have seen. Errors say what was tried:
 * - KL_ENOTFOUND: 404.
 * - KL_ECONFLICT: 409; it exists already, or its resourceVersion has changed.
 * - KL_EINVAL: refused (see kl_kube_status), which for a 403 names the permission; or bad configuration.
 * - KL_EUNAVAILABLE: no answer, 5xx, a server that is not ready, or cancelled; a write may have happened. */
#ifndef KL_KUBE_API_CLIENT_H
#define KL_KUBE_API_CLIENT_H

#include "kube/kubeconfig.h"

typedef struct kl_kube kl_kube;

/* Reads the configuration, and contacts nothing yet. Every wait fails at once while cancel_fd is readable
 * (-1: never). The caller owns *out, which is NULL on failure. */
kl_code kl_kube_open(const kl_kube_options *options, int cancel_fd, kl_kube **out, kl_error *err);
/* Another client with the same credentials, as for another thread. Either may be closed first. */
kl_code kl_kube_clone(kl_kube *kube, int cancel_fd, kl_kube **out, kl_error *err);
void kl_kube_close(kl_kube *kube);                  /* accepts NULL */
const char *kl_kube_namespace(const kl_kube *kube); /* the pod's or the context's, else "default" */
int kl_kube_status(const kl_kube *kube);            /* the HTTP status of the last call; 0 if it got none */

typedef enum { KL_KUBE_OTHER, KL_KUBE_DENIED, KL_KUBE_NO_NAMESPACE } kl_kube_cause;
/* After a call that failed with the status 403 or 404, this tells whether RBAC denied it or its namespace is
 * absent. */
kl_kube_cause kl_kube_last_cause(const kl_kube *kube);

/* An object or a collection. What does not apply is NULL. All but `query` is escaped here. */
typedef struct {
    const char *api;         /* "v1", "batch/v1" */
    const char *resource;    /* "pods" */
    const char *namespace;   /* NULL: every namespace, or a resource that has none */
    const char *name;        /* NULL: the collection */
    const char *subresource; /* "status", "scale", "log" */
    const char *labels;      /* selectors, as kubectl takes them */
    const char *fields;
    const char *query; /* such as "dryRun=All&fieldManager=kilter" */
} kl_kube_target;

typedef enum {
    KL_KUBE_GET,
    KL_KUBE_CREATE, /* the target is the collection */
    KL_KUBE_UPDATE,
    KL_KUBE_MERGE_PATCH,
    KL_KUBE_JSON_PATCH,
    KL_KUBE_STRATEGIC_PATCH,
    KL_KUBE_APPLY,  /* on the server; needs a fieldManager in the query */
    KL_KUBE_DELETE, /* the body, if any, is a DeleteOptions */
} kl_kube_verb;

/* Borrows `body`, which may be NULL. The caller owns *reply, which is NULL on failure; `reply` may be NULL.
 */
kl_code kl_kube_call(kl_kube *kube, kl_kube_verb verb, const kl_kube_target *target, const json_t *body,
                     json_t **reply, kl_error *err);
/* Reads every page. The caller owns *list, which is NULL on failure: the server's list, with all "items". */
kl_code kl_kube_list(kl_kube *kube, const kl_kube_target *target, json_t **list, kl_error *err);

/* Returns once the server has accepted a watch of the collection, which it will end after duration_s. The
 * client's next call ends it too. */
kl_code kl_kube_watch(kl_kube *kube, const kl_kube_target *target, const char *version, uint32_t duration_s,
                      kl_error *err);
/* The caller owns *event, which is NULL on failure and at the orderly end of the watch. */
kl_code kl_kube_next_event(kl_kube *kube, uint64_t deadline_ms, json_t **event, kl_error *err);

/* Waits for half to all of *pause_ms, and doubles that up to a few seconds. False if cancelled. */
bool kl_kube_back_off(const kl_kube *kube, uint32_t *pause_ms);

#endif
