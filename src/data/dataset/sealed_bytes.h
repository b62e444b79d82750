/* sealed_bytes.h: the framing of what a cache stores. Sealed bytes end in a footer:
 *
 *     u64 their size | u64 their hash | u64 magic
 *
 * All of it can be made again from the data, so it is checksummed rather than synced. */
#ifndef KL_DATA_DATASET_SEALED_BYTES_H
#define KL_DATA_DATASET_SEALED_BYTES_H

#include "data/formats/binary_records.h"

/* "kldata6". It changes whenever files would be parsed or kept otherwise. */
#define KL_CACHE_MAGIC 0x36617461646c6bU

enum { KL_FOOTER_SIZE, KL_FOOTER_HASH, KL_FOOTER_MAGIC, KL_FOOTER_FIELDS };

/* Appends the footer, and returns the hash. */
static inline uint64_t kl_seal(kl_buf *bytes) {
    uint64_t footer[KL_FOOTER_FIELDS] = {bytes->size, kl_hash(bytes->data, bytes->size, 0), KL_CACHE_MAGIC};
    kl_write_bytes(bytes, footer, sizeof footer);
    return footer[KL_FOOTER_HASH];
}

/* Returns a reader of what precedes the footer, which has failed if the bytes are damaged. */
static inline kl_reader kl_unseal(const kl_buf *bytes) {
    uint64_t footer[KL_FOOTER_FIELDS];
    if (bytes->size < sizeof footer) return (kl_reader){.failed = true};
    size_t size = bytes->size - sizeof footer;
    memcpy(footer, bytes->data + size, sizeof footer);
    return (kl_reader){bytes->data, size,
                       footer[KL_FOOTER_MAGIC] != KL_CACHE_MAGIC || footer[KL_FOOTER_SIZE] != size ||
                           footer[KL_FOOTER_HASH] != kl_hash(bytes->data, size, 0)};
}

/* A field of any length follows its size. */
static inline void kl_write_sized(kl_buf *out, const void *bytes, size_t n) {
    kl_write_u64(out, n);
    kl_write_bytes(out, bytes, n);
}

static inline kl_text kl_read_sized(kl_reader *reader) { return kl_read_text(reader, kl_read_u64(reader)); }

#endif
