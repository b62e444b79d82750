/* recordio.h: single chunks of Paddle's RecordIO. Both the Go and the Fluid dialect are read, and Go's is
 * written. */
#ifndef KL_DATA_FORMATS_RECORDIO_H
#define KL_DATA_FORMATS_RECORDIO_H

#include "data/formats/format.h"

extern const kl_format kl_format_recordio;

typedef enum { KL_RECORDIO_NONE, KL_RECORDIO_SNAPPY, KL_RECORDIO_GZIP } kl_recordio_compressor;

enum { KL_RECORDIO_HEADER_BYTES = 20 };

/* Both return the cause of a failure, or NULL. The first finds how many bytes follow a chunk's header. The
 * second verifies those bytes and fills the empty `records`, where each record is a u32 length and that many
 * bytes. */
const char *kl_recordio_measure(const uint8_t *head, uint32_t *stored_bytes);
const char *kl_recordio_unpack(const uint8_t *head, kl_text stored, kl_buf *records);

/* Appends one chunk. `payload` is its records, each a u32 length and that many bytes. */
void kl_recordio_write_chunk(kl_buf *out, kl_text payload, uint32_t records,
                             kl_recordio_compressor compressor);

#endif
