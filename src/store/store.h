/* store.h: the coordination store, a key-value store with compare-and-set, watches and leases. It holds the
 * few small values that a job's processes must agree on, and is never on a step's path.
 *
 * Calls block for a few seconds at most. They return KL_EUNAVAILABLE when the store cannot be reached, and a
 * write that failed so may still have happened. One thread at a time may use a store, except for
 * kl_store_interrupt. */
#ifndef KL_STORE_STORE_H
#define KL_STORE_STORE_H

#include "base/fs.h"
#include "store/types.h"

/* `url` is "etcd[s]://HOST:PORT[,HOST:PORT...][/NAME]" or "k8s://[NAMESPACE/][NAME]", where NAME keeps jobs
 * apart and defaults to `name`; or NULL, for the embedded store in `folder`. A malformed URL is KL_EINVAL.
 * Nothing is contacted yet. */
kl_code kl_store_open(const char *url, const char *folder, const char *name, kl_store **out, kl_error *err);
/* Borrows the NAME of such a URL. Returns "" if it has none, or if `url` is NULL. */
const char *kl_store_url_name(const char *url);
/* Opens the etcd at "HOST:PORT[,...][/NAME]". Without NAME the key "a/b" is etcd's "/a/b", where other
 * programs can find it; with NAME it is "/kilter/NAME/a/b". Errors do not repeat `location`. */
kl_code kl_store_open_etcd(const char *location, bool secure, kl_store **out, kl_error *err);
/* Fails if the URL holds a user name or a password, so that no later message can show it. */
kl_code kl_store_refuse_secrets(const char *url, kl_error *err);
void kl_store_close(kl_store *store); /* accepts NULL */
/* Makes the call in progress, and every later one, fail at once. Any thread may call this. */
void kl_store_interrupt(kl_store *store);

/* Replaces `value`, and keeps a NUL after it. An absent key is no error: its revision is 0. */
kl_code kl_store_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision, kl_error *err);
/* Works like kl_store_get for a short value. One that does not fit is cut. */
kl_code kl_store_get_text(kl_store *store, const char *key, kl_path *value, kl_revision *revision,
                          kl_error *err);
/* Works like kl_store_get. The caller owns *value, which is NULL unless the key is there and holds JSON. */
kl_code kl_store_get_json(kl_store *store, const char *key, json_t **value, kl_revision *revision,
                          kl_error *err);
/* Writes the key if it is still at *revision, and updates *revision. Otherwise returns KL_ECONFLICT. With a
 * nonzero lease, the key vanishes when the lease ends; if it has ended already, the result is
 * KL_ENOTFOUND. Unless `guard` is NULL, it must hold too: a lock's holder uses it so that it cannot write
 * once it has lost the lock. */
kl_code kl_store_swap(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                      uint64_t lease, kl_revision *revision, kl_error *err);
/* Returns once the key is no longer at `revision`, or KL_EAGAIN after timeout_ms. It notices a write within a
 * few milliseconds, and costs next to nothing while it waits. */
kl_code kl_store_watch(kl_store *store, const char *key, kl_revision revision, uint32_t timeout_ms,
                       kl_error *err);

/* A grant may round the TTL up. Once the lease has ended, a renewal returns KL_ENOTFOUND and a revocation
 * succeeds. */
kl_code kl_store_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease, kl_error *err);
kl_code kl_store_renew(kl_store *store, uint64_t lease, kl_error *err);
kl_code kl_store_revoke(kl_store *store, uint64_t lease, kl_error *err);

#endif
