/* checkpoint_file.h: a standalone pserver's checkpoint file. It has a header, a directory, and each
 * parameter's values as they lie in memory. Its CRC-32 (IEEE) is kept in the record that names it, not in the
 * file. */
#ifndef KL_COMPAT_PSERVER_CHECKPOINT_FILE_H
#define KL_COMPAT_PSERVER_CHECKPOINT_FILE_H

#include "base/fs.h"
#include "compat/pserver/parameters.h"

/* The file appears whole and durable, or not at all. */
kl_code kl_parameters_write(const char *path, const kl_parameter_set *set, uint32_t *checksum, kl_error *err);
/* Fills an empty set, which is empty again after a failure. Errors name the file. */
kl_code kl_parameters_read(const char *path, uint32_t checksum, kl_parameter_set *out, kl_error *err);

#endif
