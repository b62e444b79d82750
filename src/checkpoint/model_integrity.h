/* model_integrity.h: whether a finished job's model file is still the one that its result names. */
#ifndef KL_CHECKPOINT_MODEL_INTEGRITY_H
#define KL_CHECKPOINT_MODEL_INTEGRITY_H

#include "checkpoint/model_export.h"
#include "storage/storage.h"

/* Reads a whole object, and gives its SHA-256 as a result does. */
kl_code kl_model_sha256(kl_storage *storage, const char *key, char sha256[KL_SHA256_HEX_BYTES],
                        kl_error *err);

/* Reads the folder's whole model. KL_ECORRUPT unless it has the SHA-256 that the result gives. A folder that
 * holds a model but no result of Kilter's has nothing to compare with, and passes. */
kl_code kl_model_verify(kl_storage *storage, kl_error *err);

/* For a command that is about to call a job done: writes a damaged model again from the final checkpoint. It
 * does nothing if the job is unfinished. */
kl_code kl_model_repair(kl_storage *storage, const kl_log *log, kl_error *err);

#endif
