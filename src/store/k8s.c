/* k8s.c: the store on the Kubernetes API. The whole store is one JSON document in an annotation of a Lease
 * object, and the object's resourceVersion makes each write atomic. Kubernetes allows 256 KiB of annotations.
 *
 * The API server does not expire the leases in the document. A client that has seen one go unrenewed for its
 * TTL, on its own clock, ends it with a write, so that all clients agree on whether it has ended. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/util.h"
#include "kube/informer.h"
#include "kube/object_fields.h"
#include "store/backend.h"
#include "store/k8s_document.h"

#define ANNOTATION "kilter.dev/store"

enum {
    PATIENCE_MS = 4000,
    RECHECK_MS = 5000, /* A stream from a frozen server is silent, so a watch also reads this often. */
    POLL_MS = 250,     /* A watch reads this often while it has no stream. */
    INFORMER_LAG_MS = 50,
    STALL_MS = 500,
    MAX_NAME_BYTES = 200,
};

typedef struct {
    kl_kube *kube;
    kl_informer *informer; /* This is opened by the first watch that has to wait. */
    char namespace[MAX_NAME_BYTES + 1], name[MAX_NAME_BYTES + sizeof "kilter-"];
    /* These are as last read or written. `object` is NULL if the Lease was absent. */
    json_t *object, *document;
    json_t *renewals_seen;
    uint64_t read_ms, stalled_ms;
    /* This is the last resourceVersion in the informer that made a watch read from the server. */
    char checked_version[32];
} k8s;

/* Calls kl_k8s_document_observe with a clock that stops while the server is stalled, because nobody can renew
 * a lease during that time. */
static uint64_t observe(k8s *self, const json_t *document, uint64_t *end_ms) {
    uint64_t lease =
        kl_k8s_document_observe(document, self->renewals_seen, kl_now_ms() - self->stalled_ms, end_ms);
    if (lease) *end_ms += self->stalled_ms;
    return lease;
}

static kl_kube_target target_of(const k8s *self, const char *name) {
    return (kl_kube_target){
        .api = "coordination.k8s.io/v1", .resource = "leases", .namespace = self->namespace, .name = name};
}

static kl_code document_of(const k8s *self, const json_t *object, json_t **document, kl_error *err) {
    /* Revisions start from the time, so that a store that is made anew repeats none. */
    if (!kl_k8s_document_parse(kl_annotation_of(object, ANNOTATION), kl_wall_us(), document, err))
        return KL_OK;
    return kl_wrap(err, "the annotation " ANNOTATION " of the Lease %s/%s", self->namespace, self->name);
}

/* Takes `object`. */
static kl_code adopt(k8s *self, json_t *object, kl_error *err) {
    json_decref(self->object);
    json_decref(self->document);
    self->object = object;
    self->read_ms = kl_now_ms();
    if (document_of(self, object, &self->document, err)) return err->code;
    observe(self, self->document, &(uint64_t){0});
    return KL_OK;
}

static kl_code call(k8s *self, kl_kube_verb verb, const json_t *body, kl_error *err) {
    kl_kube_target target = target_of(self, verb == KL_KUBE_CREATE ? NULL : self->name);
    json_t *object;
    uint64_t began_ms = kl_now_ms();
    kl_code rc = kl_kube_call(self->kube, verb, &target, body, &object, err);
    uint64_t took_ms = kl_now_ms() - began_ms;
    if (took_ms > STALL_MS) self->stalled_ms += took_ms;
    if (rc == KL_EUNAVAILABLE) json_object_clear(self->renewals_seen);
    if (!rc || (rc == KL_ENOTFOUND && verb == KL_KUBE_GET)) return adopt(self, object, err);
    if (rc != KL_ENOTFOUND) return rc;
    /* A create finds nothing only if the namespace is absent; an update, if the Lease was deleted. */
    return err->code = verb == KL_KUBE_CREATE ? KL_EINVAL : KL_ECONFLICT;
}

/* Creates or updates the Lease, and keeps its other fields, such as its owner. Returns KL_ECONFLICT if it has
 * changed since it was read. */
static kl_code write_document(k8s *self, const json_t *document, kl_error *err) {
    char *text = json_dumps(document, JSON_COMPACT);
    json_t *object = self->object ? json_deep_copy(self->object)
                                  : json_pack("{s{ss s{ss}}}", "metadata", "name", self->name, "labels",
                                              "app.kubernetes.io/managed-by", "kilter");
    json_t *change = json_pack("{s{s{ss}}}", "metadata", "annotations", ANNOTATION, text);
    kl_code rc = json_object_update_recursive(object, change)
                     ? kl_fail_memory(err)
                     : call(self, self->object ? KL_KUBE_UPDATE : KL_KUBE_CREATE, object, err);
    json_decref(change);
    json_decref(object);
    free(text);
    return rc;
}

/* A change to the document. */
typedef struct {
    enum { SWAP, GRANT, RENEW, REVOKE } verb;
    uint64_t lease;
    uint32_t ttl_ms; /* This is for a grant, and the rest for a swap. */
    const kl_guard *guard;
    kl_guard expected;
    const char *value;
} edit;

static kl_code check_revision(const json_t *document, const kl_guard *guard, kl_error *err) {
    if (!guard || kl_k8s_document_revision(document, guard->key) == guard->revision) return KL_OK;
    return kl_fail(err, KL_ECONFLICT, 0, "'%s' has changed in the store", guard->key);
}

static kl_code apply(json_t *document, const edit *e, kl_error *err) {
    if (e->verb == SWAP &&
        (check_revision(document, &e->expected, err) || check_revision(document, e->guard, err)))
        return err->code;
    bool needs_lease = e->verb == SWAP ? e->lease != 0 : e->verb != GRANT, done = true;
    if (needs_lease && !kl_k8s_document_has_lease(document, e->lease))
        return kl_fail(err, KL_ENOTFOUND, 0, "the lease has ended");
    switch (e->verb) {
    case SWAP: done = kl_k8s_document_put(document, e->expected.key, e->value, e->lease); break;
    case GRANT: done = kl_k8s_document_grant(document, e->lease, e->ttl_ms); break;
    case RENEW: done = kl_k8s_document_renew(document, e->lease); break;
    case REVOKE: kl_k8s_document_revoke(document, e->lease); break;
    }
    return done ? KL_OK : kl_fail_memory(err);
}

/* Writes a changed copy of the document. Returns KL_EAGAIN if another writer was quicker. */
static kl_code try_edit(k8s *self, const edit *change, kl_error *err) {
    json_t *document = json_deep_copy(self->document);
    kl_code rc = document ? apply(document, change, err) : kl_fail_memory(err);
    if (!rc && (rc = write_document(self, document, err)) == KL_ECONFLICT) rc = KL_EAGAIN;
    json_decref(document);
    return rc;
}

/* Reads the document and revokes the expired leases. A lease has expired only if a read that began after its
 * end still shows no renewal. */
static kl_code read_and_sweep(k8s *self, kl_error *err) {
    uint64_t began_ms = kl_now_ms();
    kl_code rc = call(self, KL_KUBE_GET, NULL, err);
    while (!rc) {
        uint64_t end_ms, lease = observe(self, self->document, &end_ms);
        if (end_ms > began_ms) break;
        rc = try_edit(self, &(edit){REVOKE, .lease = lease}, err);
    }
    return rc;
}

/* Reads the document, and changes it unless `change` is NULL. */
static kl_code transact(kl_store *store, const edit *change, kl_error *err) {
    k8s *self = store->state;
    uint64_t deadline_ms = kl_now_ms() + (uint64_t)2 * PATIENCE_MS;
    for (uint64_t tries = 1;; tries++) {
        kl_code rc = read_and_sweep(self, err);
        if (!rc && change) rc = try_edit(self, change, err);
        if (rc != KL_EAGAIN) return rc;
        if (kl_now_ms() >= deadline_ms)
            return kl_fail(err, KL_EUNAVAILABLE, 0, "the Lease %s/%s changes too often to be written",
                           self->namespace, self->name);
        if (kl_store_wait(store, -1, kl_random_id() % (4 * tries), err)) return err->code;
    }
}

static kl_code k8s_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision,
                       kl_error *err) {
    const k8s *self = store->state;
    if (transact(store, NULL, err)) return err->code;
    *revision = kl_k8s_document_revision(self->document, key);
    kl_k8s_document_value(self->document, key, value);
    return KL_OK;
}

static kl_code k8s_swap(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                        uint64_t lease, kl_revision *revision, kl_error *err) {
    k8s *self = store->state;
    kl_code rc = transact(store, &(edit){SWAP, lease, 0, guard, {key, *revision}, value}, err);
    if (!rc) *revision = kl_k8s_document_revision(self->document, key);
    return rc;
}

/* Works out when the key must next be read from the server. The informer may lag, so what it shows is only a
 * hint: a changed key calls for a read now, and a lease for one when it may have expired. */
static kl_code next_read_time(kl_store *store, const char *key, kl_revision revision, uint64_t *read_at_ms,
                              kl_error *err) {
    k8s *self = store->state;
    kl_kube_target target = target_of(self, self->name);
    if (!self->informer && kl_informer_open(self->kube, &target, &self->informer, err)) return err->code;
    json_t *items, *document = NULL;
    kl_code rc = kl_informer_read(self->informer, &items, err);
    /* A permission may be missing. The pause keeps callers that retry from spinning. */
    if (rc == KL_EINVAL) {
        kl_store_wait(store, -1, POLL_MS, &(kl_error){0});
        return rc;
    }
    *read_at_ms = self->read_ms + POLL_MS;
    if (rc == KL_EUNAVAILABLE) return KL_OK;
    if (!rc && !document_of(self, json_array_get(items, 0), &document, err)) {
        const char *version = kl_text_at(json_array_get(items, 0), "metadata.resourceVersion");
        observe(self, document, read_at_ms);
        *read_at_ms = KL_MIN(KL_MAX(*read_at_ms, self->read_ms + POLL_MS), self->read_ms + RECHECK_MS);
        if (kl_k8s_document_revision(document, key) != revision) {
            bool is_new = strcmp(version, self->checked_version) != 0;
            *read_at_ms = is_new ? 0 : self->read_ms + POLL_MS;
            snprintf(self->checked_version, sizeof self->checked_version, "%s", version);
        }
    }
    json_decref(document);
    json_decref(items);
    return KL_OK;
}

/* Waits until the key should be read again. Renewals reach a watcher through the informer, so they cost the
 * server no extra call. */
static kl_code await_next_read(kl_store *store, const char *key, kl_revision revision, uint64_t deadline_ms,
                               kl_error *err) {
    k8s *self = store->state;
    for (uint64_t now_ms, read_at_ms = 0; (now_ms = kl_now_ms()) < deadline_ms;) {
        if (next_read_time(store, key, revision, &read_at_ms, err)) return err->code;
        if (read_at_ms <= now_ms) return KL_OK;
        if (kl_store_wait(store, kl_informer_fd(self->informer), KL_MIN(read_at_ms, deadline_ms) - now_ms,
                          err))
            return err->code;
    }
    return kl_fail(err, KL_EAGAIN, 0, "'%s' has not changed", key);
}

static kl_code k8s_watch(kl_store *store, const char *key, kl_revision revision, uint64_t deadline_ms,
                         kl_error *err) {
    const k8s *self = store->state;
    /* If the last read already showed this revision, and there is time for the informer to report a change,
     * the watch starts without a read. */
    bool known = self->document && kl_k8s_document_revision(self->document, key) == revision &&
                 deadline_ms >= kl_now_ms() + INFORMER_LAG_MS;
    for (;; known = true) {
        if (known && await_next_read(store, key, revision, deadline_ms, err)) return err->code;
        if (transact(store, NULL, err)) return err->code;
        if (kl_k8s_document_revision(self->document, key) != revision) return KL_OK;
    }
}

static kl_code k8s_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease, kl_error *err) {
    edit grant = {GRANT, kl_random_id(), .ttl_ms = ttl_ms};
    kl_code rc = transact(store, &grant, err);
    if (!rc) *lease = grant.lease;
    return rc;
}

static kl_code k8s_renew(kl_store *store, uint64_t lease, kl_error *err) {
    return transact(store, &(edit){RENEW, .lease = lease}, err);
}

static kl_code k8s_revoke(kl_store *store, uint64_t lease, kl_error *err) {
    return transact(store, &(edit){REVOKE, .lease = lease}, err);
}

static void k8s_close(kl_store *store) {
    k8s *self = store->state;
    kl_informer_close(self->informer);
    kl_kube_close(self->kube);
    json_decref(self->object);
    json_decref(self->document);
    json_decref(self->renewals_seen);
    free(self);
}

static kl_code check_name(const char *name, size_t length, const char *what, kl_error *err) {
    if (length && length <= MAX_NAME_BYTES &&
        strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-.") >= length && !strchr("-.", name[0]) &&
        !strchr("-.", name[length - 1]))
        return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "write k8s://[NAMESPACE/]NAME, where the %s has 1 to %d lower-case letters and digits, with '-' "
        "or '.' between them",
        what, MAX_NAME_BYTES);
}

kl_code kl_k8s_attach(kl_store *store, const char *location, const char *name, kl_error *err) {
    static const kl_backend backend = {k8s_get,   k8s_swap,   k8s_watch, k8s_grant,
                                       k8s_renew, k8s_revoke, k8s_close};
    const char *slash = strchr(location, '/'), *given = slash ? slash + 1 : location;
    if (*given || !name) name = given;
    if ((slash && check_name(location, (size_t)(slash - location), "namespace", err)) ||
        check_name(name, strlen(name), "name", err))
        return err->code;
    k8s *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    store->backend = &backend;
    store->state = self;
    if (!(self->renewals_seen = json_object())) return kl_fail_memory(err);
    if (kl_kube_open(&(kl_kube_options){.patience_ms = PATIENCE_MS}, store->interrupt_fd, &self->kube, err))
        return err->code;
    const char *namespace = slash ? location : kl_kube_namespace(self->kube);
    snprintf(self->namespace, sizeof self->namespace, "%.*s", (int)strcspn(namespace, "/"), namespace);
    snprintf(self->name, sizeof self->name, "kilter-%s", name);
    return KL_OK;
}
