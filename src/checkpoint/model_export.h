/* model_export.h: turns the final checkpoint into model.safetensors. */
#ifndef KL_CHECKPOINT_MODEL_EXPORT_H
#define KL_CHECKPOINT_MODEL_EXPORT_H

#include <openssl/types.h>

#include "checkpoint/manifest.h"

enum { KL_MODEL_FORMAT = 1, KL_SHA256_HEX_BYTES = 65 };
enum { KL_LARGEST_MODEL_HEADER = 100000000 }; /* That is the limit of safetensors itself. */

/* Ends a SHA-256 digest, and writes it in hexadecimal as a result gives it. */
kl_code kl_sha256_finish(EVP_MD_CTX *digest, char sha256[KL_SHA256_HEX_BYTES], kl_error *err);

/* Writes the file durably, as a stream, and gives its SHA-256. Memory holds one large partition or a few
 * small ones, and the buffers of sorted_runs.h. With `parallel`, several threads read the checkpoint. */
kl_code kl_export_model(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                        bool parallel, char sha256[KL_SHA256_HEX_BYTES], kl_error *err);

#endif
