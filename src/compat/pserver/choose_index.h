/* choose_index.h: which index a standalone pserver claims in etcd.
 *
 * An etcd that has lost its data, or was away for longer than a lease, shows every index as free. So the
 * checkpoint folder is asked too. There each index has a record with the address of its last server, and a
 * file that its server keeps locked while it lives. A server takes back the index that is recorded for its
 * address, and a newcomer takes that of a server which is gone. */
#ifndef KL_COMPAT_PSERVER_CHOOSE_INDEX_H
#define KL_COMPAT_PSERVER_CHOOSE_INDEX_H

#include "compat/pserver/checkpoints.h"

typedef struct kl_index_search kl_index_search;

/* Call this before claiming an index in etcd. If this address had an index below `count`, it locks that
 * index's file. It borrows `checkpoints`. The caller owns *out, and keeps it for as long as it holds the
 * index. */
kl_code kl_index_search_open(kl_pserver_checkpoints *checkpoints, uint32_t count, kl_index_search **out,
                             kl_error *err);
void kl_index_search_close(kl_index_search *search); /* accepts NULL */

/* Tries once to claim an index, and on success sets it in the checkpoints. Returns KL_EAGAIN if none can be
 * had yet. */
kl_code kl_index_search_try(kl_index_search *search, kl_lease_lock *lock, kl_error *err);

#endif
