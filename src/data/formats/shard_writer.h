/* shard_writer.h: writes the files PREFIX-00000 and on, so that they appear all together or not at all.
 *
 * They are written in a hidden, private folder beside their destination, and then moved. No file system moves
 * several files atomically, so a marker file exists during the moves. If the writer is killed then, readers
 * refuse the marked shards, and the next writer removes them. */
#ifndef KL_DATA_FORMATS_SHARD_WRITER_H
#define KL_DATA_FORMATS_SHARD_WRITER_H

#include "data/formats/copy_permissions.h"

typedef struct {
    kl_path prefix, folder, staging, marker;
    int lock;
} kl_shard_set;

/* KL_ECONFLICT if there are shards of that name, other than those of a writer that was killed. */
kl_code kl_shard_set_check(const char *prefix, kl_error *err);
/* Makes the folder, keeps other writers out, and removes what a killed one left. The caller closes *out, also
 * after a failure. */
kl_code kl_shard_set_open(const char *prefix, kl_shard_set *out, kl_error *err);
/* Returns the path at which the caller must write a shard, durably. */
kl_path kl_shard_set_staged_path(const kl_shard_set *set, uint32_t shard);
/* Moves the first `count` shards into place. A failure leaves none there, or all of them if it came after the
 * last move. */
kl_code kl_shard_set_publish(kl_shard_set *set, uint32_t count, kl_permissions permissions, kl_error *err);
void kl_shard_set_close(kl_shard_set *set);

/* For readers: KL_EDATA if `path` is a shard of a set that is not complete. */
kl_code kl_shard_check_complete(const char *path, kl_error *err);

#endif
