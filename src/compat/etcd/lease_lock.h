/* lease_lock.h: a lock on one key of the store, held under a lease that a thread renews.
 *
 * A second key, "holder/KEY", names whoever took the lock last, and has no lease. So a holder whose lease ran
 * out can tell whether anyone came between, and takes the lock again if not. */
#ifndef KL_COMPAT_ETCD_LEASE_LOCK_H
#define KL_COMPAT_ETCD_LEASE_LOCK_H

#include "compat/etcd/endpoints.h"

typedef struct kl_lease_lock kl_lease_lock;

/* `endpoints` is as in kl_store_open_endpoints. The caller owns *out, which is NULL on failure. */
kl_code kl_lease_lock_open(const char *endpoints, uint32_t ttl_ms, const kl_log *log, kl_lease_lock **out,
                           kl_error *err);
void kl_lease_lock_close(kl_lease_lock *lock); /* Releases the key at once, and accepts NULL. */

/* Takes the key if it is still at `revision`, and otherwise returns KL_ECONFLICT. Do not call it again after
 * a success. */
kl_code kl_lease_lock_try(kl_lease_lock *lock, const char *key, const char *value, kl_revision revision,
                          kl_error *err);

/* Once the lock has been taken, any thread may call these. While the store is unreachable for longer than the
 * TTL, the lock is neither held nor lost. */
bool kl_lease_lock_is_held(const kl_lease_lock *lock);
bool kl_lease_lock_is_lost(const kl_lease_lock *lock);
/* Returns how often the key has been written: once, and again whenever the lease ended or the store was
 * wiped. */
uint32_t kl_lease_lock_times_taken(const kl_lease_lock *lock);
/* Names a key that this holder has written, whose absence shows that the store was wiped. From then on a
 * rival counts only while that key exists, so one that was merely quicker to reach a wiped store is evicted.
 * Call it at most once. */
void kl_lease_lock_set_witness(kl_lease_lock *lock, const char *witness);
/* Returns a guard for writes that must fail once a successor has taken the lock. */
kl_guard kl_lease_lock_guard(const kl_lease_lock *lock);

#endif
