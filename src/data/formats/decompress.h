/* decompress.h: reads a file's bytes from start to end, decompressing them and converting text to
 * UTF-8. One thread at a time per stream. */
#ifndef KL_DATA_FORMATS_DECOMPRESS_H
#define KL_DATA_FORMATS_DECOMPRESS_H

#include "data/formats/bucket_reader.h"
#include "data/formats/text.h"

typedef struct kl_stream kl_stream;

/* The path "-" is standard input. `path` must outlive the stream. The caller owns *out, NULL on failure. */
kl_code kl_stream_open(const char *path, kl_stream **out, kl_error *err);
/* The same, but it takes over `reader`, also if it fails. That is NULL, or was opened earlier on the path. */
kl_code kl_stream_adopt(const char *path, kl_bucket_reader *reader, kl_stream **out, kl_error *err);
/* Borrows the reader of a file in a bucket. It is NULL for any other file. */
kl_bucket_reader *kl_stream_bucket_reader(const kl_stream *stream);
void kl_stream_close(kl_stream *stream); /* accepts NULL */

/* Borrows the next n bytes until the next peek. There are fewer only at the end of the file. Memory grows
 * with the bytes that exist, not with n. Damaged compression and compression bombs are errors. */
kl_code kl_stream_peek(kl_stream *stream, size_t n, kl_text *out, kl_error *err);
void kl_stream_skip(kl_stream *stream, size_t n);   /* The n bytes must have been peeked. */
uint64_t kl_stream_offset(const kl_stream *stream); /* Returns the bytes skipped so far. */

/* Lets a peek give fewer bytes than it asked for, if they hold a line's end and a pipe has sent no more
 * within `patience_ms` of the call. 0 turns that off. */
void kl_stream_allow_pauses(kl_stream *stream, uint32_t patience_ms);
bool kl_stream_paused(const kl_stream *stream);           /* Says whether that cut the last peek short. */
kl_code kl_stream_wait(kl_stream *stream, kl_error *err); /* Waits for more bytes, or for the end. */

/* Fails if so few bytes have unpacked to so many that they cannot be real data. */
kl_code kl_refuse_bomb(const char *path, uint64_t packed_bytes, uint64_t unpacked_bytes, kl_error *err);

/* Call these two before anything is skipped. The first treats the file as one zlib stream, which has no
 * signature of its own to be found by. The second converts it from an encoding, as iconv names them, whose
 * name must outlive the stream. */
kl_code kl_stream_inflate(kl_stream *stream, kl_error *err);
kl_code kl_stream_decode(kl_stream *stream, const char *encoding, kl_error *err);
kl_code kl_check_text_encoding(const char *encoding, kl_error *err);
const char *kl_stream_compression(const kl_stream *stream); /* NULL, "gzip", "zlib" or "zstd" */

#endif
