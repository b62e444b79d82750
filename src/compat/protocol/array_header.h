/* array_header.h: a named array of a standalone pserver, as messages and checkpoints describe it. */
#ifndef KL_COMPAT_PROTOCOL_ARRAY_HEADER_H
#define KL_COMPAT_PROTOCOL_ARRAY_HEADER_H

#include "base/codec.h"

enum { KL_MAX_ENTRY_NAME_BYTES = 4096, KL_MAX_ENTRY_BYTES = INT32_MAX };

/* These are numbered as in Paddle. */
typedef enum {
    KL_ELEMENT_INT32,
    KL_ELEMENT_UINT32,
    KL_ELEMENT_INT64,
    KL_ELEMENT_UINT64,
    KL_ELEMENT_FLOAT32,
    KL_ELEMENT_FLOAT64,
} kl_element;

/* It borrows its name and config. */
typedef struct {
    const char *name;
    uint32_t element; /* This is a kl_element. */
    uint32_t size_bytes;
    kl_span config; /* For a parameter, this is its serialized OptimizerConfig. */
} kl_array_header;

size_t kl_element_bytes(uint32_t element);
const char *kl_element_name(uint32_t element);
void kl_array_header_codec(kl_codec *codec, kl_array_header *entry);
/* Reads the next header. Returns false at the end, and once the reader has failed. */
bool kl_array_header_read(kl_reader *in, kl_array_header *entry);
/* Returns KL_EINVAL unless the name is within its limits and the size is a whole number of a known element
 * type. */
kl_code kl_array_header_check(const kl_array_header *entry, kl_error *err);
/* Returns which of `count` servers holds that parameter. The hash is FNV-1a, as in Paddle. */
uint32_t kl_array_header_server(const char *name, uint32_t count);

#endif
