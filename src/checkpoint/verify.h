/* verify.h: what a job's folder holds of checkpoints, and what is wrong with them. It changes nothing. */
#ifndef KL_CHECKPOINT_VERIFY_H
#define KL_CHECKPOINT_VERIFY_H

#include "storage/storage.h"

/* The caller owns *out, whose fields docs/jobs.md lists. Damage is reported there, and is no failure. Unless
 * `thorough`, only manifests and the sizes of files are checked. The job may be running. */
kl_code kl_checkpoints_verify(kl_storage *storage, bool thorough, json_t **out, kl_error *err);

#endif
