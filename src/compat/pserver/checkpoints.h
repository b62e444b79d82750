/* checkpoints.h: the checkpoints of one standalone pserver.
 *
 * The record in the store's key checkpoints/<i> names the newest file and the one before it. A file is
 * durable before the record names it, and is deleted only once the record no longer does.
 *
 * With etcd, the folder has a copy of the record, in case etcd loses it or was unreachable at the last save.
 * The copy also has the server's address, the number of servers and the queue's pass. */
#ifndef KL_COMPAT_PSERVER_CHECKPOINTS_H
#define KL_COMPAT_PSERVER_CHECKPOINTS_H

#include "compat/etcd/lease_lock.h"
#include "compat/pserver/checkpoint_file.h"

/* One thread at a time may use this. It owns `last_good`, and borrows the rest. */
typedef struct {
    kl_store *store;
    kl_path folder;
    uint32_t index;
    kl_log info, warning;
    json_t *last_good; /* This is the record of the last file that was read or written. */

    /* The rest is for a server with etcd. */
    kl_lease_lock *lock; /* This is NULL without etcd, where a file lock guards the index. */
    /* This is the hash of the job's name, or else the job's id. Jobs that differ in it may share a folder. */
    uint64_t name_hash;
    const char *address;
    uint32_t server_count, pass;
} kl_pserver_checkpoints;

/* Returns the path of an index's record ("json") or of its lock file ("lock"). */
kl_path kl_pserver_checkpoints_path(const kl_pserver_checkpoints *self, uint32_t index,
                                    const char *extension);
/* The caller owns *out, which is NULL if the folder has no record for that index. */
kl_code kl_pserver_checkpoints_read_record(const kl_pserver_checkpoints *self, uint32_t index, json_t **out,
                                           kl_error *err);
/* Sets whether the store names a checkpoint of that index. */
kl_code kl_pserver_checkpoints_is_known(const kl_pserver_checkpoints *self, uint32_t index, bool *known,
                                        kl_error *err);

/* Makes the folder, and tries a write. */
kl_code kl_pserver_checkpoints_check_folder(const char *folder, kl_error *err);
/* Fills an empty set from the newest undamaged file. It stays empty if no record names one.
 *
 * This call and a first save return KL_EFAILED if the other servers have trained and this one has no
 * checkpoint. */
kl_code kl_pserver_checkpoints_restore(kl_pserver_checkpoints *self, kl_parameter_set *out, kl_error *err);
kl_code kl_pserver_checkpoints_save(kl_pserver_checkpoints *self, const kl_parameter_set *set, kl_error *err);
/* Makes a last save while etcd is unreachable, so only the folder's record names the file. */
kl_code kl_pserver_checkpoints_save_aside(kl_pserver_checkpoints *self, const kl_parameter_set *set,
                                          kl_error *err);
void kl_pserver_checkpoints_free(kl_pserver_checkpoints *self);

#endif
