/* lease_lock.h: holding a key of the store under a lease, which a thread keeps up.
 *
 * The key "holder/KEY" names whoever took it last, and has no lease. So a holder whose lease ran out can tell
 * whether anyone came between, and takes the key again if not. */
#ifndef KL_COMPAT_ETCD_LEASE_LOCK_H
#define KL_COMPAT_ETCD_LEASE_LOCK_H

#include "compat/etcd/endpoints.h"

typedef struct kl_lease_lock kl_lease_lock;

/* `endpoints` as in kl_store_open_endpoints. The caller owns *out. */
kl_code kl_lease_lock_open(const char *endpoints, uint32_t ttl_ms, const kl_log *log, kl_lease_lock **out,
                           kl_error *err);
void kl_lease_lock_close(kl_lease_lock *claim); /* frees the key at once; accepts NULL */

/* Takes the key if it is still at `revision`; else KL_ECONFLICT. Not again after a success. */
kl_code kl_lease_lock_try(kl_lease_lock *claim, const char *key, const char *value, kl_revision revision,
                          kl_error *err);

/* After a success, from any thread. A claim is neither held nor lost while the store is out of reach. */
bool kl_lease_lock_is_held(const kl_lease_lock *claim);
bool kl_lease_lock_is_lost(const kl_lease_lock *claim);
/* How often the key has been written: once, and again whenever the lease ended or the store was wiped. */
uint32_t kl_lease_lock_times_taken(const kl_lease_lock *claim);
/* Once only. From now on a rival counts only while the store has `witness`, a key that this holder has
 * written. A rival that was quicker to reach a wiped store is therefore evicted. */
void kl_lease_lock_set_witness(kl_lease_lock *claim, const char *witness);
/* For writes that must not follow a successor's claim. */
kl_guard kl_lease_lock_guard(const kl_lease_lock *claim);

#endif
