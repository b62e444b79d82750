/* model.h: reads a finished model.safetensors. Any number of threads may share an open model. */
#ifndef KILTER_MODEL_H
#define KILTER_MODEL_H

#include <stddef.h>
#include <stdint.h>

#include "kilter/error.h"
#include "kilter/tensor.h"

typedef struct kl_model kl_model;

typedef struct {
    kl_dtype dtype;
    uint32_t rank;
    uint64_t shape[KL_MAX_RANK];
    const void *values; /* borrowed until kl_model_close; aligned for its type */
    size_t size_bytes;
} kl_model_tensor;

/* `path` is the file, or the job folder that holds it. A file in its job's folder is read whole first, and
 * gives KL_ECORRUPT unless it has the SHA-256 of the job's result. On success the caller owns *out. */
KL_API kl_code kl_model_open(const char *path, kl_model **out, kl_error *err);
KL_API void kl_model_close(kl_model *model); /* accepts NULL */

/* Borrows a value given to kl_client_add_metadata. NULL if there is none. */
KL_API const char *kl_model_metadata(const kl_model *model, const char *name);
/* KL_ENOTFOUND if there is none. A table is the tensors NAME.keys (sorted) and NAME.rows. */
KL_API kl_code kl_model_find(const kl_model *model, const char *name, kl_model_tensor *out, kl_error *err);
/* Fills rows ([count, width]) from a table, which must be that wide. An unseen key reads as in training. */
KL_API kl_code kl_model_lookup(const kl_model *model, const char *table, uint32_t width, const uint64_t *keys,
                               size_t count, float *rows, kl_error *err);

#endif
