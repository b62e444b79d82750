#include "base/bytes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

uint8_t *kl_buf_extend(kl_buf *buf, size_t n) {
    if (n > SIZE_MAX / 4 || !kl_grow(&buf->data, &buf->capacity, KL_MAX(buf->size + n, 128), 1))
        buf->failed = true;
    if (buf->failed) return NULL;
    buf->size += n;
    return buf->data + buf->size - n;
}

void kl_buf_free(kl_buf *buf) {
    free(buf->data);
    *buf = (kl_buf){0};
}

void kl_write_bytes(kl_buf *buf, const void *bytes, size_t n) {
    uint8_t *to = kl_buf_extend(buf, n);
    if (to && n) memcpy(to, bytes, n);
}

void kl_write_u8(kl_buf *buf, uint8_t value) { kl_write_bytes(buf, &value, sizeof value); }
void kl_write_u32(kl_buf *buf, uint32_t value) { kl_write_bytes(buf, &value, sizeof value); }
void kl_write_u64(kl_buf *buf, uint64_t value) { kl_write_bytes(buf, &value, sizeof value); }
void kl_write_f64(kl_buf *buf, double value) { kl_write_bytes(buf, &value, sizeof value); }

void kl_buf_printf(kl_buf *buf, const char *fmt, ...) {
    va_list args, again;
    va_start(args, fmt);
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, fmt, args);
    if (length < 0) buf->failed = true;
    char *to = (char *)kl_buf_extend(buf, (size_t)length + 1);
    if (to) {
        vsnprintf(to, (size_t)length + 1, fmt, again);
        buf->size--;
    }
    va_end(again);
    va_end(args);
}

const char *kl_buf_text(const kl_buf *buf) { return buf->size && !buf->failed ? (char *)buf->data : ""; }

const uint8_t *kl_read_bytes(kl_reader *reader, size_t n) {
    if (n > reader->left) reader->failed = true;
    if (reader->failed) return NULL;
    const uint8_t *bytes = reader->at;
    if (n) reader->at += n;
    reader->left -= n;
    return bytes;
}

static uint64_t read_number(kl_reader *reader, size_t n) {
    uint64_t value = 0;
    const uint8_t *bytes = kl_read_bytes(reader, n);
    if (bytes) memcpy(&value, bytes, n);
    return value;
}

uint8_t kl_read_u8(kl_reader *reader) { return (uint8_t)read_number(reader, sizeof(uint8_t)); }
uint32_t kl_read_u32(kl_reader *reader) { return (uint32_t)read_number(reader, sizeof(uint32_t)); }
uint64_t kl_read_u64(kl_reader *reader) { return read_number(reader, sizeof(uint64_t)); }

double kl_read_f64(kl_reader *reader) {
    uint64_t bits = kl_read_u64(reader);
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
