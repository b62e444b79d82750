#include "data/formats/parquet_pages.h"

#include <lz4.h>
#include <snappy-c.h>
#include <zlib.h>
#include <zstd.h>

#include "data/formats/binary_records.h"
#include "data/formats/parquet_encodings.h"

enum { UNCOMPRESSED, SNAPPY, GZIP, LZO, BROTLI, HADOOP_LZ4, ZSTD, LZ4_RAW };
enum {
    FETCH_BYTES = 256 << 10,
    FIRST_HEADER_BYTES = 256,
    LONGEST_HEADER = 16 << 20,
    LONGEST_PAGE = 512 << 20
};

kl_code kl_parquet_file_open(const char *path, kl_bucket_reader *bucket, kl_parquet_file *file,
                             kl_error *err) {
    file->bucket = bucket;
    return bucket ? kl_bucket_reader_size(bucket, &file->size_bytes, err)
                  : kl_file_open(path, KL_FILE_READ, &file->local, &file->size_bytes, err);
}

void kl_parquet_file_close(kl_parquet_file *file) { kl_file_close(file->local); }

kl_code kl_parquet_fetch(kl_parquet_file *file, uint64_t offset, size_t size, kl_buf *out, kl_error *err) {
    if (file->bucket) return kl_bucket_reader_read(file->bucket, offset, size, out, err);
    uint8_t *bytes = kl_buf_extend(out, size);
    kl_code rc = bytes ? kl_file_read(file->local, offset, bytes, size, err) : kl_fail_memory(err);
    if (rc != KL_ECORRUPT) return rc;
    return kl_fail(err, KL_EDATA, 0, "the file changed while it was read; wait until it is written");
}

kl_code kl_parquet_count_unpacked(kl_parquet_file *file, uint64_t bytes, kl_error *err) {
    uint64_t total = atomic_fetch_add(&file->unpacked_bytes, bytes) + bytes;
    return kl_refuse_bomb("the file", file->size_bytes, total, err);
}

const char *kl_parquet_unknown_codec(uint64_t codec) {
    return codec == LZO ? "LZO" : codec == BROTLI ? "Brotli" : codec > LZ4_RAW ? "an unknown codec" : NULL;
}

/* A gzip page may have several members. */
static bool unpack_gzip(kl_text packed, char *out, size_t size) {
    z_stream stream = {.next_in = (Bytef *)packed.at,
                       .avail_in = (uInt)packed.size,
                       .next_out = (Bytef *)out,
                       .avail_out = (uInt)size};
    if (inflateInit2(&stream, 32 + MAX_WBITS) != Z_OK) return false;
    int rc;
    while ((rc = inflate(&stream, Z_FINISH)) == Z_STREAM_END && stream.avail_in) inflateReset(&stream);
    inflateEnd(&stream);
    return rc == Z_STREAM_END && !stream.avail_out;
}

static bool unpack_lz4(kl_text packed, char *out, size_t size) {
    return LZ4_decompress_safe(packed.at, out, (int)packed.size, (int)size) == (int)size;
}

/* Hadoop writes blocks, each with its unpacked size and then pieces that have their packed sizes. */
static bool unpack_hadoop_lz4(kl_text packed, char *out, size_t size) {
    kl_reader reader = kl_text_reader(packed);
    while (reader.left) {
        uint64_t left = kl_read_uint(&reader, 4, true);
        if (reader.failed || left > size) return false;
        for (size -= left; left;) {
            kl_text piece = kl_read_text(&reader, kl_read_uint(&reader, 4, true));
            int got = LZ4_decompress_safe(piece.at, out, (int)piece.size, (int)left);
            if (got <= 0) return false;
            out += got;
            left -= (uint64_t)got;
        }
    }
    return !size;
}

static bool unpack(uint64_t codec, kl_text packed, char *out, size_t size) {
    size_t got = size;
    if (!size) return true;
    switch (codec) {
    case SNAPPY: return snappy_uncompress(packed.at, packed.size, out, &got) == SNAPPY_OK && got == size;
    case GZIP: return unpack_gzip(packed, out, size);
    case ZSTD: return ZSTD_decompress(out, size, packed.at, packed.size) == size;
    case LZ4_RAW: return unpack_lz4(packed, out, size);
    /* Arrow once wrote plain blocks under Hadoop's number. */
    case HADOOP_LZ4: return unpack_hadoop_lz4(packed, out, size) || unpack_lz4(packed, out, size);
    default:
        if (packed.size == size) memcpy(out, packed.at, size);
        return packed.size == size;
    }
}

void kl_parquet_pages_start(kl_parquet_pages *p, kl_parquet_file *file, const kl_parquet_chunk *chunk) {
    p->file = file;
    p->codec = chunk->codec;
    p->offset = chunk->offset;
    p->end = chunk->offset + chunk->size_bytes;
    p->fetched.size = p->used = 0;
}

/* Borrows at least the next `size` bytes, or all that the chunk has left. */
static kl_code peek(kl_parquet_pages *p, size_t size, kl_reader *out, kl_error *err) {
    size_t held = p->fetched.size - p->used,
           more = KL_MIN(KL_MAX(size - KL_MIN(size, held), FETCH_BYTES), p->end - p->offset);
    if (held < size && more) {
        if (held) memmove(p->fetched.data, p->fetched.data + p->used, held);
        p->fetched.size = held;
        p->used = 0;
        if (kl_parquet_fetch(p->file, p->offset, more, &p->fetched, err)) return kl_error_code(err);
        p->offset += more;
    }
    *out = (kl_reader){.at = p->fetched.size ? p->fetched.data + p->used : NULL,
                       .left = p->fetched.size - p->used};
    return KL_OK;
}

/* A header's length is known only once it has been parsed. */
static kl_code take_header(kl_parquet_pages *p, kl_parquet_page *page, kl_error *err) {
    for (size_t wanted = FIRST_HEADER_BYTES;; wanted *= 16) {
        kl_reader reader;
        if (peek(p, wanted, &reader, err)) return kl_error_code(err);
        *page = kl_parquet_page_parse(&reader);
        if (!reader.failed) {
            p->used = p->fetched.size - reader.left;
            return KL_OK;
        }
        if (p->offset == p->end || wanted >= LONGEST_HEADER)
            return kl_parquet_fail_damaged(err, "a page's header is damaged");
    }
}

kl_code kl_parquet_pages_next(kl_parquet_pages *p, kl_parquet_page *page, kl_text *bytes, kl_error *err) {
    if (take_header(p, page, err)) return kl_error_code(err);
    if (page->packed_bytes > LONGEST_PAGE || page->unpacked_bytes > LONGEST_PAGE)
        return kl_fail(err, KL_EDATA, 0, "a page is damaged, or over the limit of %d MiB",
                       LONGEST_PAGE >> 20);
    kl_reader reader;
    if (kl_parquet_count_unpacked(p->file, page->unpacked_bytes, err) ||
        peek(p, page->packed_bytes, &reader, err))
        return kl_error_code(err);
    kl_text packed = kl_read_text(&reader, page->packed_bytes);
    uint64_t levels = page->definition_bytes + page->repetition_bytes;
    if (reader.failed || levels > KL_MIN(page->packed_bytes, page->unpacked_bytes))
        return kl_parquet_fail_damaged(err, "a page's sizes are damaged");
    if (page->has_crc && page->crc != crc32(0, (const Bytef *)packed.at, (uInt)packed.size))
        return kl_parquet_fail_damaged(err, "a page fails its checksum");
    p->used += packed.size;
    p->unpacked.size = 0;
    char *out = (char *)kl_buf_extend(&p->unpacked, page->unpacked_bytes + KL_PARQUET_PADDING);
    if (!out) return kl_fail_memory(err);
    memcpy(out, packed.at, levels);
    *bytes = (kl_text){out, page->unpacked_bytes};
    if (unpack(page->compressed ? p->codec : UNCOMPRESSED,
               (kl_text){packed.at + levels, packed.size - levels}, out + levels,
               page->unpacked_bytes - levels))
        return KL_OK;
    return kl_parquet_fail_damaged(err, "a page cannot be unpacked");
}

void kl_parquet_pages_free(kl_parquet_pages *p) {
    kl_buf_free(&p->fetched);
    kl_buf_free(&p->unpacked);
}
