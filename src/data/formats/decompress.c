#include "data/formats/decompress.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/util.h"

enum {
    STEP_BYTES = 128 << 10,
    BOMB_BYTES = 64 << 20, /* Any file may unpack to this much. */
    BOMB_RATIO = 400,      /* A larger one may grow by this factor. Real tables reach about 20. */
};

typedef struct {
    kl_buf buf;
    size_t start;
    bool ended; /* Nothing more will be added. */
} byte_queue;

/* Bytes pass from the file through `packed` (if compressed) and `encoded` (if not UTF-8) into `ready`. */
struct kl_stream {
    const char *path;
    int fd; /* It is -1 if the file is in a bucket. */
    kl_bucket_reader *bucket;
    enum { PLAIN, GZIP, ZLIB, ZSTD } codec;
    z_stream gzip;
    ZSTD_DStream *zstd;
    bool in_frame;
    const char *encoding; /* `converter` is open only if this is set. */
    iconv_t converter;
    uint64_t converted_lines;
    bool mid_character; /* `encoded` ends with the start of a character, and holds nothing else. */
    uint32_t patience_ms;
    bool paused;
    byte_queue packed, encoded, ready;
    uint64_t packed_bytes, unpacked_bytes, offset;
};

static size_t waiting(const byte_queue *q) { return q->buf.size - q->start; }
static uint8_t *front(const byte_queue *q) { return q->buf.data + q->start; }

/* Borrows STEP_BYTES at the back of the queue; the caller adds those that it fills to the size. */
static uint8_t *make_room(byte_queue *q) {
    if (q->start && q->start >= waiting(q)) {
        memmove(q->buf.data, front(q), waiting(q));
        q->buf.size -= q->start;
        q->start = 0;
    }
    uint8_t *room = kl_buf_extend(&q->buf, STEP_BYTES);
    if (room) q->buf.size -= STEP_BYTES;
    return room;
}

static kl_code read_more(kl_stream *s, byte_queue *to, kl_error *err) {
    uint8_t *room = make_room(to);
    if (!room) return kl_fail_memory(err);
    if (s->bucket) {
        size_t before = to->buf.size;
        kl_code rc = kl_bucket_reader_next(s->bucket, STEP_BYTES, &to->buf, err);
        to->ended = !rc && to->buf.size == before;
        return rc;
    }
    ssize_t got;
    do got = read(s->fd, room, STEP_BYTES);
    while (got < 0 && errno == EINTR);
    if (got < 0) return kl_fail(err, KL_EIO, errno, "read %s", s->path);
    to->buf.size += (size_t)got;
    to->ended = !got;
    return KL_OK;
}

/* These two move bytes from `in` to `out`, and give the cause of a failure or NULL. */
static const char *unpack_gzip(kl_stream *s, ZSTD_inBuffer *in, ZSTD_outBuffer *out) {
    const uint8_t *bytes = in->src;
    if (!s->in_frame) {
        while (in->pos < in->size && !bytes[in->pos]) in->pos++; /* Tapes and some writers pad with zeros. */
        if (in->pos) return NULL;
        inflateReset(&s->gzip);
    }
    s->gzip.next_in = (uint8_t *)bytes;
    s->gzip.avail_in = (unsigned)in->size;
    s->gzip.next_out = out->dst;
    s->gzip.avail_out = (unsigned)out->size;
    int rc = inflate(&s->gzip, Z_NO_FLUSH);
    in->pos = in->size - s->gzip.avail_in;
    out->pos = out->size - s->gzip.avail_out;
    s->in_frame = rc != Z_STREAM_END;
    if (rc == Z_OK || rc == Z_STREAM_END || rc == Z_BUF_ERROR) return NULL;
    return s->gzip.msg ? s->gzip.msg : zError(rc);
}

static const char *unpack_zstd(kl_stream *s, ZSTD_inBuffer *in, ZSTD_outBuffer *out) {
    size_t rc = ZSTD_decompressStream(s->zstd, out, in);
    s->in_frame = rc != 0;
    return ZSTD_isError(rc) ? ZSTD_getErrorName(rc) : NULL;
}

static kl_code unpack_more(kl_stream *s, byte_queue *to, kl_error *err) {
    if (s->codec == PLAIN) return read_more(s, to, err);
    if (!waiting(&s->packed) && !s->packed.ended && read_more(s, &s->packed, err)) return kl_error_code(err);
    if (!waiting(&s->packed) && !s->in_frame) {
        to->ended = true;
        return KL_OK;
    }
    ZSTD_inBuffer in = {front(&s->packed), waiting(&s->packed), 0};
    ZSTD_outBuffer out = {make_room(to), STEP_BYTES, 0};
    if (!out.dst) return kl_fail_memory(err);
    const char *problem = s->codec != ZSTD ? unpack_gzip(s, &in, &out) : unpack_zstd(s, &in, &out);
    if (!problem && !in.pos && !out.pos && s->in_frame) problem = "the file is cut short";
    s->packed.start += in.pos;
    s->packed_bytes += in.pos;
    to->buf.size += out.pos;
    s->unpacked_bytes += out.pos;
    if (problem)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, offset %llu: the %s data cannot be unpacked (%s); copy or compress it again",
                       s->path, (unsigned long long)s->packed_bytes, kl_stream_compression(s), problem);
    return kl_refuse_bomb(s->path, s->packed_bytes, s->unpacked_bytes, err);
}

kl_code kl_refuse_bomb(const char *path, uint64_t packed_bytes, uint64_t unpacked_bytes, kl_error *err) {
    if (unpacked_bytes > BOMB_BYTES && unpacked_bytes / BOMB_RATIO > packed_bytes)
        return kl_fail(err, KL_EDATA, 0,
                       "%s unpacks to over %d times its size, as a compression bomb does; if it is real "
                       "data, unpack it first",
                       path, BOMB_RATIO);
    return KL_OK;
}

static bool can_decode(const kl_stream *s) { return waiting(&s->encoded) && !s->mid_character; }

static kl_code decode_more(kl_stream *s, kl_error *err) {
    if (!can_decode(s) && !s->encoded.ended && unpack_more(s, &s->encoded, err)) return kl_error_code(err);
    char *in = (char *)front(&s->encoded), *start = (char *)make_room(&s->ready), *out = start;
    if (!out) return kl_fail_memory(err);
    size_t in_left = waiting(&s->encoded), out_left = STEP_BYTES;
    /* With no input, iconv writes the character that it may have been holding back. */
    s->ready.ended = !in_left && s->encoded.ended;
    int cause =
        iconv(s->converter, s->ready.ended ? NULL : &in, &in_left, &out, &out_left) == SIZE_MAX ? errno : 0;
    s->encoded.start = s->encoded.buf.size - in_left;
    s->ready.buf.size += (size_t)(out - start);
    s->mid_character = cause == EINVAL;
    for (const char *c = start; c < out; c++) s->converted_lines += *c == '\n';
    if (cause != EILSEQ && (cause != EINVAL || !s->encoded.ended)) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s, line %llu: the text is not %s%s; correct --encoding", s->path,
                   (unsigned long long)s->converted_lines + 1, s->encoding,
                   cause == EINVAL ? ", or is cut short" : "");
}

kl_code kl_stream_wait(kl_stream *s, kl_error *err) {
    if (s->ready.ended) return KL_OK;
    return s->encoding ? decode_more(s, err) : unpack_more(s, &s->ready, err);
}

static bool pauses(const kl_stream *s, uint64_t deadline_ms) {
    if (s->bucket || !waiting(&s->ready) || waiting(&s->packed) || can_decode(s) ||
        !memchr(front(&s->ready), '\n', waiting(&s->ready)))
        return false;
    uint64_t now_ms = kl_now_ms();
    return !poll(&(struct pollfd){.fd = s->fd, .events = POLLIN}, 1,
                 (int)(deadline_ms - KL_MIN(now_ms, deadline_ms)));
}

void kl_stream_allow_pauses(kl_stream *s, uint32_t patience_ms) { s->patience_ms = patience_ms; }
bool kl_stream_paused(const kl_stream *s) { return s->paused; }

kl_code kl_stream_peek(kl_stream *s, size_t n, kl_text *out, kl_error *err) {
    uint64_t deadline_ms = 0;
    s->paused = false;
    while (waiting(&s->ready) < n && !s->ready.ended) {
        if (s->patience_ms && !deadline_ms && waiting(&s->ready)) deadline_ms = kl_now_ms() + s->patience_ms;
        if ((s->paused = s->patience_ms && pauses(s, deadline_ms))) break;
        if (kl_stream_wait(s, err)) return kl_error_code(err);
    }
    *out = (kl_text){waiting(&s->ready) ? (const char *)front(&s->ready) : "", KL_MIN(n, waiting(&s->ready))};
    return KL_OK;
}

void kl_stream_skip(kl_stream *s, size_t n) {
    s->ready.start += n;
    s->offset += n;
}

uint64_t kl_stream_offset(const kl_stream *s) { return s->offset; }

static kl_code open_converter(const char *encoding, iconv_t *out, kl_error *err) {
    *out = iconv_open("UTF-8", encoding);
    if ((intptr_t)*out != -1) return KL_OK;
    if (errno != EINVAL) return kl_fail(err, KL_EIO, errno, "--encoding %s", encoding);
    return kl_fail(err, KL_EINVAL, 0, "--encoding: '%s' is not known; `iconv --list` prints the names",
                   encoding);
}

kl_code kl_check_text_encoding(const char *encoding, kl_error *err) {
    iconv_t converter;
    /* To iconv an empty name means the locale's encoding, on which the records must not depend. */
    if (!*encoding) return kl_fail(err, KL_EINVAL, 0, "--encoding needs a name, such as windows-1252");
    if (open_converter(encoding, &converter, err)) return err->code;
    iconv_close(converter);
    return KL_OK;
}

kl_code kl_stream_decode(kl_stream *s, const char *encoding, kl_error *err) {
    if (open_converter(encoding, &s->converter, err)) return err->code;
    s->encoding = encoding;
    KL_SWAP(s->encoded, s->ready);
    return KL_OK;
}

kl_code kl_stream_inflate(kl_stream *s, kl_error *err) {
    if (inflateInit(&s->gzip) != Z_OK) return kl_fail_memory(err);
    s->codec = ZLIB;
    KL_SWAP(s->packed, s->ready);
    return KL_OK;
}

const char *kl_stream_compression(const kl_stream *s) {
    static const char *const names[] = {[GZIP] = "gzip", [ZLIB] = "zlib", [ZSTD] = "zstd"};
    return names[s->codec];
}

static kl_code find_codec(kl_stream *s, kl_error *err) {
    kl_text head;
    if (kl_stream_peek(s, 4, &head, err)) return kl_error_code(err);
    bool skippable = head.size == 4 && (head.at[0] & 0xf0) == 0x50 && !memcmp(head.at + 1, "\x2a\x4d\x18", 3);
    if (head.size == 4 && kl_text_starts(head, "\x1f\x8b\x08")) {
        if (inflateInit2(&s->gzip, 16 + MAX_WBITS) != Z_OK) return kl_fail_memory(err);
        s->codec = GZIP;
    } else if (kl_text_is(head, "\x28\xb5\x2f\xfd") || skippable) {
        if (!(s->zstd = ZSTD_createDStream())) return kl_fail_memory(err);
        s->codec = ZSTD;
    } else {
        return KL_OK;
    }
    s->packed = s->ready;
    s->ready = (byte_queue){0};
    return KL_OK;
}

static kl_code open_file(kl_stream *s, kl_error *err) {
    if (kl_is_bucket_url(s->path)) {
        if (!s->bucket && !(s->bucket = kl_bucket_reader_open(s->path, false))) return kl_fail_memory(err);
        return kl_bucket_reader_size(s->bucket, &(uint64_t){0}, err);
    }
    s->fd =
        strcmp(s->path, "-") ? open(s->path, O_RDONLY | O_CLOEXEC) : fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    return s->fd < 0 ? kl_fail(err, KL_EIO, errno, "open %s", s->path) : KL_OK;
}

kl_bucket_reader *kl_stream_bucket_reader(const kl_stream *s) { return s->bucket; }

kl_code kl_stream_open(const char *path, kl_stream **out, kl_error *err) {
    return kl_stream_adopt(path, NULL, out, err);
}

kl_code kl_stream_adopt(const char *path, kl_bucket_reader *reader, kl_stream **out, kl_error *err) {
    *out = NULL;
    kl_stream *s = malloc(sizeof *s);
    if (!s) {
        kl_bucket_reader_close(reader);
        return kl_fail_memory(err);
    }
    *s = (kl_stream){.path = path, .fd = -1, .bucket = reader};
    kl_code rc = open_file(s, err) ? err->code : find_codec(s, err);
    if (rc)
        kl_stream_close(s);
    else
        *out = s;
    return rc;
}

void kl_stream_close(kl_stream *s) {
    if (!s) return;
    if (s->fd >= 0) close(s->fd);
    kl_bucket_reader_close(s->bucket);
    if (s->codec == GZIP || s->codec == ZLIB) inflateEnd(&s->gzip);
    if (s->encoding) iconv_close(s->converter);
    ZSTD_freeDStream(s->zstd);
    kl_buf_free(&s->packed.buf);
    kl_buf_free(&s->encoded.buf);
    kl_buf_free(&s->ready.buf);
    free(s);
}
