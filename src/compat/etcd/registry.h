/* registry.h: the standalone pservers in etcd: their number in /ps_desired, and their addresses in /ps/<i>.
 */
#ifndef KL_COMPAT_ETCD_REGISTRY_H
#define KL_COMPAT_ETCD_REGISTRY_H

#include "compat/etcd/lease_lock.h"
#include "job/partition_map.h"

enum { KL_MAX_REGISTERED = 4096 };

/* The stored number, which is `proposed` if there was none. With 0 proposed, KL_EAGAIN until there is one. */
kl_code kl_registry_count(kl_store *store, uint32_t proposed, uint32_t *count, kl_error *err);
/* KL_EAGAIN, with `address` unchanged, if no server holds that index. */
kl_code kl_registry_address(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES], kl_error *err);
/* The same, but an index that is free is no error, and has the revision 0. */
kl_code kl_registry_read(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES],
                         kl_revision *revision, kl_error *err);
/* As kl_lease_lock_try, for a server that listens at `address`. */
kl_code kl_registry_claim(kl_lease_lock *claim, uint32_t index, const char *address, kl_revision revision,
                          kl_error *err);

#endif
