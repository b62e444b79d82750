/* codec.h: one list of fields serves both to write a record and to read it. */
#ifndef KL_BASE_CODEC_H
#define KL_BASE_CODEC_H

#include <string.h>

#include "base/bytes.h"

/* Exactly one pointer is set. Writing changes no field. A failure sticks to the buffer or the reader. */
typedef struct {
    kl_buf *out;
    kl_reader *in;
} kl_codec;

/* Borrowed bytes. */
typedef struct {
    const uint8_t *data;
    size_t size;
} kl_span;

static inline kl_span kl_span_of(const kl_buf *buf) { return (kl_span){buf->data, buf->size}; }
static inline kl_span kl_span_of_text(const char *text) {
    return (kl_span){(const uint8_t *)text, strlen(text)};
}
static inline kl_reader kl_reader_of(kl_span span) { return (kl_reader){.at = span.data, .left = span.size}; }
/* Makes the buffer a copy of the span. Returns false if memory runs out. */
bool kl_buf_assign(kl_buf *buf, kl_span span);

void kl_codec_bool(kl_codec *codec, bool *value);
void kl_codec_u32(kl_codec *codec, uint32_t *value);
void kl_codec_u64(kl_codec *codec, uint64_t *value);
void kl_codec_i64(kl_codec *codec, int64_t *value);
void kl_codec_f64(kl_codec *codec, double *value);
/* Reading fails, and gives 0, above `max`. */
void kl_codec_up_to(kl_codec *codec, uint32_t *value, uint32_t max);
/* What is read is borrowed from the reader. A NULL text is written as "", and a text read is never NULL. */
void kl_codec_span(kl_codec *codec, kl_span *span);
void kl_codec_text(kl_codec *codec, const char **text);
/* This is for a text in an array. Reading fails if it does not fit. */
void kl_codec_chars(kl_codec *codec, char *text, size_t capacity);

#endif
