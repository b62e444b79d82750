/* bytes.h: writing and reading little-endian bytes. Failure is sticky: do all the fields, then test `failed`.
 */
#ifndef KL_BASE_BYTES_H
#define KL_BASE_BYTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tensors are sent and stored as they lie in memory");

/* A zeroed buffer is empty. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool failed; /* Memory has run out. */
} kl_buf;

/* Adds n uninitialised bytes and lends them until the next write. Returns NULL once the buffer has failed. */
uint8_t *kl_buf_extend(kl_buf *buf, size_t n);
void kl_buf_free(kl_buf *buf);
void kl_write_bytes(kl_buf *buf, const void *bytes, size_t n);
void kl_write_u8(kl_buf *buf, uint8_t value);
void kl_write_u32(kl_buf *buf, uint32_t value);
void kl_write_u64(kl_buf *buf, uint64_t value);
void kl_write_f64(kl_buf *buf, double value);
/* Appends text, and keeps a NUL after it that `size` does not count. */
void kl_buf_printf(kl_buf *buf, const char *fmt, ...) KL_PRINTF(2, 3);

/* Lends the text that kl_buf_printf has made. It is "" if there is none, or if the buffer has failed. */
const char *kl_buf_text(const kl_buf *buf);

typedef struct {
    const uint8_t *at;
    size_t left;
    bool failed;
} kl_reader;

const uint8_t *kl_read_bytes(kl_reader *reader, size_t n); /* Lends them; NULL after a failure. */
uint8_t kl_read_u8(kl_reader *reader);                     /* These give 0 after a failure. */
uint32_t kl_read_u32(kl_reader *reader);
uint64_t kl_read_u64(kl_reader *reader);
double kl_read_f64(kl_reader *reader);

#endif
