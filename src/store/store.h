/* store.h: a few small values that a job's processes agree on. It is never on a step's path.
 *
 * Calls block, for a few seconds at most, and give KL_EUNAVAILABLE when the store cannot be reached; a write
 * that failed so may still have happened. One thread at a time per store, but for kl_store_interrupt. */
#ifndef KL_STORE_STORE_H
#define KL_STORE_STORE_H

#include "store/types.h"

/* `url` is "etcd[s]://HOST:PORT[,HOST:PORT...][/NAME]" or "k8s://[NAMESPACE/][NAME]", where NAME keeps jobs
 * apart and defaults to `name`; or NULL, for the embedded store in `folder`. A malformed URL is KL_EINVAL.
 * Nothing is contacted yet. */
kl_code kl_store_open(const char *url, const char *folder, const char *name, kl_store **out, kl_error *err);
/* Borrows the NAME of such a URL, which is "" if it has none, or if `url` is NULL. */
const char *kl_store_url_name(const char *url);
/* Opens the etcd at "HOST:PORT[,...][/NAME]". Without NAME the key "a/b" is etcd's "/a/b", where other
 * programs can find it; with NAME it is "/kilter/NAME/a/b". Errors do not repeat `location`. */
kl_code kl_store_open_etcd(const char *location, bool secure, kl_store **out, kl_error *err);
/* Fails if the URL holds a user name or a password, so that no later message can show it. */
kl_code kl_store_refuse_secrets(const char *url, kl_error *err);
void kl_store_close(kl_store *store); /* accepts NULL */
/* Makes the call in progress, and every later one, fail at once. From any thread. */
void kl_store_interrupt(kl_store *store);

/* Replaces `value`, and keeps a NUL after it. An absent key is no error. */
kl_code kl_store_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision, kl_error *err);
/* Writes if the key is still at *revision, and updates that; else KL_ECONFLICT. With a nonzero lease, the key
 * vanishes when the lease ends; KL_ENOTFOUND if it has. */
kl_code kl_store_swap(kl_store *store, const char *key, const char *value, uint64_t lease,
                      kl_revision *revision, kl_error *err);
/* The same, but also KL_ECONFLICT unless the guard's key is at its revision: a write by a lock's holder. */
kl_code kl_store_swap_guarded(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                              uint64_t lease, kl_revision *revision, kl_error *err);
/* Returns once the key is no longer at `revision`, or KL_EAGAIN after timeout_ms. It notices a write within a
 * few milliseconds, and costs next to nothing while it waits. */
kl_code kl_store_watch(kl_store *store, const char *key, kl_revision revision, uint32_t timeout_ms,
                       kl_error *err);

kl_code kl_store_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease,
                       kl_error *err);                                   /* may round ttl up */
kl_code kl_store_renew(kl_store *store, uint64_t lease, kl_error *err);  /* KL_ENOTFOUND once it has ended */
kl_code kl_store_revoke(kl_store *store, uint64_t lease, kl_error *err); /* it may have ended */

#endif
