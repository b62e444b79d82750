/* backend.h: the interface that each kind of store implements. store.c has checked the arguments. */
#ifndef KL_STORE_BACKEND_H
#define KL_STORE_BACKEND_H

#include <stdatomic.h>

#include "store/etcd_gateway.h"
#include "store/types.h"

/* These work as store.h describes, except that `get` appends to `value` and `revoke` may give KL_ENOTFOUND. A
 * read-only store leaves `swap` and the three lease calls NULL. */
typedef struct {
    kl_code (*get)(kl_store *, const char *key, kl_buf *value, kl_revision *, kl_error *);
    kl_code (*swap)(kl_store *, const kl_guard *, const char *key, const char *value, uint64_t lease,
                    kl_revision *, kl_error *);
    kl_code (*watch)(kl_store *, const char *key, kl_revision, uint64_t deadline_ms, kl_error *);
    kl_code (*grant)(kl_store *, uint32_t ttl_ms, uint64_t *lease, kl_error *);
    kl_code (*renew)(kl_store *, uint64_t lease, kl_error *);
    kl_code (*revoke)(kl_store *, uint64_t lease, kl_error *);
    void (*close)(kl_store *);
} kl_backend;

struct kl_store {
    const kl_backend *backend;
    void *state; /* The back end owns this. */
    atomic_bool interrupted;
    int interrupt_fd; /* This becomes readable once the store is interrupted. */
};

/* These set `backend` and `state` as soon as there is something to close, also if they then fail. */
kl_code kl_sqlite_attach(kl_store *store, const char *folder, kl_error *err);
kl_code kl_etcd_attach(kl_store *store, const char *location, const char *name, kl_error *err);
kl_code kl_etcds_attach(kl_store *store, const char *location, const char *name, kl_error *err);
/* If neither `location` nor `name` gives a name, the keys lie at etcd's root. */
kl_code kl_etcd_attach_any(kl_store *store, const char *location, bool secure, const char *name,
                           kl_error *err);
kl_code kl_relay_attach(kl_store *store, const char *location, const char *name, kl_error *err);
kl_code kl_k8s_attach(kl_store *store, const char *location, const char *name, kl_error *err);

/* Borrows the connection of a store that is an etcd. */
kl_gateway *kl_etcd_gateway(const kl_store *store);

/* Fails with KL_EUNAVAILABLE once the store has been interrupted. */
kl_code kl_store_check_open(const kl_store *store, kl_error *err);
/* Sleeps for that long, or until `fd` is readable (pass -1 for none). Fails if the store is interrupted. */
kl_code kl_store_wait(kl_store *store, int fd, uint64_t duration_ms, kl_error *err);

#endif
