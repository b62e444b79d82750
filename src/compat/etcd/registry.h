/* registry.h: how standalone pservers register in etcd. /ps_desired has their number, and /ps/<i> their
 * addresses. */
#ifndef KL_COMPAT_ETCD_REGISTRY_H
#define KL_COMPAT_ETCD_REGISTRY_H

#include "compat/etcd/lease_lock.h"
#include "job/partition_map.h"

enum { KL_MAX_REGISTERED = 4096 };

/* Reads the number of servers, and first writes `proposed` if there is none. If `proposed` is 0, it returns
 * KL_EAGAIN until there is one. */
kl_code kl_registry_count(kl_store *store, uint32_t proposed, uint32_t *count, kl_error *err);
/* Returns KL_EAGAIN, and leaves `address` unchanged, if no server holds that index. */
kl_code kl_registry_address(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES], kl_error *err);
/* Works like kl_registry_address, but a free index is no error: its revision is 0. */
kl_code kl_registry_read(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES],
                         kl_revision *revision, kl_error *err);
/* Locks that index, as kl_lease_lock_try does, for a server that listens at `address`. */
kl_code kl_registry_lock(kl_lease_lock *lock, uint32_t index, const char *address, kl_revision revision,
                         kl_error *err);

#endif
