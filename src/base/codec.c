#include "base/codec.h"

bool kl_buf_assign(kl_buf *buf, kl_span span) {
    buf->size = 0;
    kl_write_bytes(buf, span.data, span.size);
    return !buf->failed;
}

void kl_codec_bool(kl_codec *codec, bool *value) {
    if (codec->out)
        kl_write_u8(codec->out, *value);
    else
        *value = kl_read_u8(codec->in);
}

/* A number is stored as it lies in memory. */
static void number_codec(kl_codec *codec, void *value, size_t n) {
    static const uint8_t zero[sizeof(uint64_t)];
    if (codec->out) {
        kl_write_bytes(codec->out, value, n);
        return;
    }
    const uint8_t *bytes = kl_read_bytes(codec->in, n);
    memcpy(value, bytes ? bytes : zero, n);
}

void kl_codec_u32(kl_codec *codec, uint32_t *value) { number_codec(codec, value, sizeof *value); }
void kl_codec_u64(kl_codec *codec, uint64_t *value) { number_codec(codec, value, sizeof *value); }
void kl_codec_i64(kl_codec *codec, int64_t *value) { number_codec(codec, value, sizeof *value); }
void kl_codec_f64(kl_codec *codec, double *value) { number_codec(codec, value, sizeof *value); }

void kl_codec_up_to(kl_codec *codec, uint32_t *value, uint32_t max) {
    kl_codec_u32(codec, value);
    if (codec->out || *value <= max) return;
    codec->in->failed = true;
    *value = 0;
}

void kl_codec_span(kl_codec *codec, kl_span *span) {
    if (codec->out) {
        if (span->size > UINT32_MAX) codec->out->failed = true;
        kl_write_u32(codec->out, (uint32_t)span->size);
        kl_write_bytes(codec->out, span->data, span->size);
        return;
    }
    size_t size = kl_read_u32(codec->in);
    span->data = kl_read_bytes(codec->in, size);
    span->size = codec->in->failed ? 0 : size;
}

void kl_codec_text(kl_codec *codec, const char **text) {
    const char *given = codec->out && *text ? *text : "";
    kl_span span = {(const uint8_t *)given, strlen(given) + 1};
    kl_codec_span(codec, &span);
    if (codec->out) return;
    if (!span.size || span.data[span.size - 1]) codec->in->failed = true;
    *text = codec->in->failed ? "" : (const char *)span.data;
}

void kl_codec_chars(kl_codec *codec, char *text, size_t capacity) {
    const char *borrowed = text;
    kl_codec_text(codec, &borrowed);
    if (codec->out) return;
    size_t size = strlen(borrowed) + 1;
    if (size > capacity) codec->in->failed = true;
    if (codec->in->failed)
        *text = '\0';
    else
        memcpy(text, borrowed, size);
}
