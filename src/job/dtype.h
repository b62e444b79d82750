/* dtype.h: element types, by the names that safetensors gives them. */
#ifndef KL_JOB_DTYPE_H
#define KL_JOB_DTYPE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "kilter/tensor.h"

bool kl_dtype_known(kl_dtype dtype);
const char *kl_dtype_name(kl_dtype dtype);
uint32_t kl_dtype_bytes(kl_dtype dtype);

/* Computes the size of a tensor. Returns false if it is above 2^48 bytes. */
bool kl_shape_bytes(kl_dtype dtype, uint32_t rank, const uint64_t *shape, uint64_t *size_bytes);
/* Returns a new object with "dtype" and "shape", or NULL if out of memory. */
json_t *kl_shape_to_json(kl_dtype dtype, uint32_t rank, const uint64_t *shape);
bool kl_shape_from_json(const json_t *json, kl_dtype *dtype, uint32_t *rank, uint64_t shape[KL_MAX_RANK]);

#endif
