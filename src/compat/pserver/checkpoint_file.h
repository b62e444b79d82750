/* checkpoint_file.h: a standalone pserver's checkpoint: a header, a directory, and each parameter's values as
 * they lie in memory. Whoever names the file keeps its CRC-32 (IEEE). */
#ifndef KL_COMPAT_PSERVER_CHECKPOINT_FILE_H
#define KL_COMPAT_PSERVER_CHECKPOINT_FILE_H

#include "base/fs.h"
#include "compat/pserver/parameters.h"

/* The file appears whole and durable, or not at all. */
kl_code kl_shard_file_write(const char *path, const kl_shard *shard, uint32_t *checksum, kl_error *err);
/* Fills an empty shard, which is empty again after a failure. Errors name the file. */
kl_code kl_shard_file_read(const char *path, uint32_t checksum, kl_shard *out, kl_error *err);

#endif
