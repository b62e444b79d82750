/* recordio.c: Paddle's RecordIO: chunks of five u32 and a payload. After the magic, Go's dialect has
 * checksum, compressor, size and count; Fluid's has the count first. They also frame Snappy differently. */
#include "data/formats/recordio.h"

#include <snappy-c.h>
#include <zlib.h>

#include "data/formats/record_payload.h"

enum {
    MAGIC = 0x01020304,
    HEADER_BYTES = KL_RECORDIO_HEADER_BYTES,
    /* It limits both the stored and the unpacked size. Paddle's writer stops at 32 MiB. */
    MAX_CHUNK_BYTES = 64 << 20,
    SNAPPY_FRAME_BYTES = 65536,
};

#define GO_SNAPPY "\xff\x06\0\0sNaPpY"
#define FLUID_SNAPPY "snappy\0"

static const char *const damaged = "the chunk's compressed data is damaged";
static const char *const too_large = "the chunk unpacks to more than the limit of 64 MiB";

typedef struct {
    uint32_t crc, compressor, size, records;
} header;

typedef struct {
    kl_payload payload;
    kl_buf chunk;            /* The records of the current chunk, unpacked. */
    size_t at;               /* Where the next record starts in `chunk`. */
    uint64_t offset;         /* Where the current chunk starts in the file. */
    uint64_t unpacked_bytes; /* The total of all chunks so far, which reveals a compression bomb. */
} recordio_state;

static uint32_t crc_of(kl_text bytes) { return (uint32_t)crc32_z(0, (const uint8_t *)bytes.at, bytes.size); }

static bool is_recordio(kl_text head) {
    kl_reader reader = kl_text_reader(head);
    return kl_read_u32(&reader) == MAGIC;
}

/* These append what they unpack, and give the cause of a failure or NULL. */
static const char *unpack_snappy_block(kl_text block, bool compressed, kl_buf *out) {
    size_t size = block.size;
    if (compressed && snappy_uncompressed_length(block.at, block.size, &size) != SNAPPY_OK) return damaged;
    if (size > SNAPPY_FRAME_BYTES) return damaged;
    if (out->size + size > MAX_CHUNK_BYTES) return too_large;
    char *to = (char *)kl_buf_extend(out, size);
    if (!to) return damaged;
    if (!compressed) memcpy(to, block.at, size);
    return compressed && snappy_uncompress(block.at, block.size, to, &size) != SNAPPY_OK ? damaged : NULL;
}

static const char *unpack_go_snappy(kl_reader *reader, kl_buf *out) {
    while (reader->left) {
        uint8_t type = kl_read_u8(reader);
        kl_reader frame = kl_text_reader(kl_read_text(reader, kl_read_uint(reader, 3, false)));
        if (reader->failed) return damaged;
        if (type >= 0x80) continue; /* Skip the stream identifier and padding. */
        uint32_t crc = kl_read_u32(&frame);
        if (type > 1 || frame.failed) return damaged;
        size_t start = out->size;
        const char *problem = unpack_snappy_block(kl_read_text(&frame, frame.left), type == 0, out);
        if (problem) return problem;
        if (crc != kl_masked_crc32c(out->data + start, out->size - start)) return damaged;
    }
    return NULL;
}

/* Fluid's own reader ignores the blocks' checksums. So does this one, as the chunk's checksum covers the same
 * bytes. */
static const char *unpack_fluid_snappy(kl_reader *reader, kl_buf *out) {
    kl_read_bytes(reader, sizeof FLUID_SNAPPY - 1);
    while (reader->left) {
        uint8_t compressed = kl_read_u8(reader);
        size_t size = kl_read_uint(reader, 2, true);
        kl_read_u32(reader);
        kl_text block = kl_read_text(reader, size);
        const char *problem =
            reader->failed || compressed > 1 ? damaged : unpack_snappy_block(block, compressed, out);
        if (problem) return problem;
    }
    return NULL;
}

static const char *unpack_gzip(kl_text stored, kl_buf *out) {
    z_stream z = {.next_in = (uint8_t *)stored.at, .avail_in = (unsigned)stored.size};
    int rc = inflateInit2(&z, 16 + MAX_WBITS);
    while (rc == Z_OK && out->size <= MAX_CHUNK_BYTES - SNAPPY_FRAME_BYTES &&
           (z.next_out = kl_buf_extend(out, SNAPPY_FRAME_BYTES))) {
        z.avail_out = SNAPPY_FRAME_BYTES;
        rc = inflate(&z, Z_NO_FLUSH);
        out->size -= z.avail_out;
        if (rc == Z_STREAM_END && z.avail_in) rc = inflateReset(&z);
    }
    inflateEnd(&z);
    return rc == Z_STREAM_END ? NULL : rc == Z_OK ? too_large : damaged;
}

static const char *unpack(header h, kl_text stored, kl_buf *out) {
    kl_reader reader = kl_text_reader(stored);
    const char *problem = NULL;
    if (h.compressor == KL_RECORDIO_NONE)
        kl_write_bytes(out, stored.at, stored.size);
    else if (h.compressor == KL_RECORDIO_GZIP)
        problem = unpack_gzip(stored, out);
    else
        problem = kl_text_starts(stored, FLUID_SNAPPY) ? unpack_fluid_snappy(&reader, out)
                                                       : unpack_go_snappy(&reader, out);
    if (problem) return problem;
    uint64_t records = 0;
    for (reader = (kl_reader){out->data, out->size, false}; reader.left && !reader.failed; records++)
        kl_read_bytes(&reader, kl_read_u32(&reader));
    return reader.failed || records != h.records ? "the chunk does not hold the records that it counts"
                                                 : NULL;
}

static bool is_plausible(header h) { return h.compressor <= KL_RECORDIO_GZIP && h.size <= MAX_CHUNK_BYTES; }

/* Tells the dialects apart by the third field. It is Fluid's compressor, at most 2, or Go's size, which is
 * larger because no record fits in two bytes. */
static header header_of(const uint8_t *head) {
    uint32_t f[4];
    memcpy(f, head + sizeof(uint32_t), sizeof f);
    return f[2] <= KL_RECORDIO_GZIP ? (header){f[1], f[2], f[3], f[0]} : (header){f[0], f[1], f[2], f[3]};
}

const char *kl_recordio_measure(const uint8_t *head, uint32_t *stored_bytes) {
    *stored_bytes = header_of(head).size;
    if (!is_recordio((kl_text){(const char *)head, HEADER_BYTES}))
        return "no RecordIO chunk starts here; copy or write the file again";
    return is_plausible(header_of(head))
               ? NULL
               : "a chunk's header is damaged, or its size is over the limit of 64 MiB";
}

const char *kl_recordio_unpack(const uint8_t *head, kl_text stored, kl_buf *records) {
    header h = header_of(head);
    return crc_of(stored) == h.crc ? unpack(h, stored, records) : "the chunk fails its checksum";
}

/* Gives the header in the dialect whose checksum holds. If neither does, *problem says why, and the header is
 * the likelier one. */
static kl_code choose_dialect(kl_source *s, kl_reader *fields, header *out, kl_text *stored,
                              const char **problem, kl_error *err) {
    uint32_t f[4];
    for (size_t i = 0; i < KL_COUNT(f); i++) f[i] = kl_read_u32(fields);
    const header dialects[] = {{f[0], f[1], f[2], f[3]}, {f[1], f[2], f[3], f[0]}};
    header likely = is_plausible(dialects[0]) ? dialects[0] : dialects[1];
    if (!is_plausible(likely))
        return kl_fail(
            err, KL_EDATA, 0,
            "%s, offset %llu: a chunk's header is damaged, or its size is over the limit of %d MiB", s->path,
            (unsigned long long)kl_stream_offset(s->stream), MAX_CHUNK_BYTES >> 20);
    const header tries[] = {dialects[0], dialects[1], likely};
    for (size_t i = 0; i < KL_COUNT(tries); i++) {
        if (!is_plausible(*out = tries[i])) continue;
        if (kl_stream_peek(s->stream, HEADER_BYTES + out->size, stored, err)) return err->code;
        *stored = (kl_text){stored->at + HEADER_BYTES, stored->size - HEADER_BYTES};
        *problem = stored->size < out->size      ? "the file is cut short"
                   : crc_of(*stored) != out->crc ? "the chunk fails its checksum"
                                                 : NULL;
        if (!*problem) break;
    }
    return KL_OK;
}

static kl_code read_chunk(kl_source *s, kl_input_block *block, kl_error *err) {
    recordio_state *state = s->state;
    state->offset = kl_stream_offset(s->stream);
    state->chunk.size = state->at = 0;
    kl_text bytes;
    if (kl_stream_peek(s->stream, HEADER_BYTES, &bytes, err)) return err->code;
    if (bytes.size < HEADER_BYTES) {
        if (bytes.size) kl_frame_add_damage(block, state->offset, 1, "the file is cut short");
        block->last = true;
        return KL_OK;
    }
    kl_reader fields = kl_text_reader(bytes);
    if (kl_read_u32(&fields) != MAGIC)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, offset %llu: no RecordIO chunk starts here; copy or write the file again",
                       s->path, (unsigned long long)state->offset);
    header h;
    const char *problem = NULL;
    if (choose_dialect(s, &fields, &h, &bytes, &problem, err)) return err->code;
    if (!problem) problem = unpack(h, bytes, &state->chunk);
    if (state->chunk.failed) return kl_fail_memory(err);
    kl_stream_skip(s->stream, HEADER_BYTES + bytes.size);
    state->unpacked_bytes += state->chunk.size;
    if (kl_refuse_bomb(s->path, kl_stream_offset(s->stream), state->unpacked_bytes, err)) return err->code;
    if (problem) {
        state->chunk.size = 0;
        kl_frame_add_damage(block, state->offset, h.records, problem);
    }
    return KL_OK;
}

static void cut_record(recordio_state *state, kl_input_block *block) {
    kl_reader reader = {state->chunk.data + state->at, state->chunk.size - state->at, false};
    kl_text record = kl_read_text(&reader, kl_read_u32(&reader));
    state->at = state->chunk.size - reader.left;
    if (record.size <= KL_MAX_RECORD_BYTES)
        kl_frame_add(block, state->offset, record);
    else
        kl_frame_add_damage(block, state->offset, 1, "the record is over the limit of 32 MiB");
}

static kl_code open_recordio(kl_source *source, kl_error *err) {
    (void)err;
    kl_buf_printf(&source->how, "RecordIO");
    return KL_OK;
}

static kl_code cut_recordio(kl_source *s, kl_input_block *block, kl_error *err) {
    recordio_state *state = s->state;
    bool first = !kl_stream_offset(s->stream);
    for (size_t frames = 0; kl_frame_fits(block, frames); frames++) {
        if (state->at == state->chunk.size && read_chunk(s, block, err)) return err->code;
        if (state->at < state->chunk.size) cut_record(state, block);
    }
    if (first && !block->bytes.failed) state->payload = kl_payload_detect(s, block, KL_PAYLOAD_PICKLE);
    return KL_OK;
}

static bool parse_recordio(const kl_source *s, kl_input_block *block, kl_row *row) {
    return kl_payload_parse(((const recordio_state *)s->state)->payload, block, row);
}

static void release_recordio(kl_source *s) { kl_buf_free(&((recordio_state *)s->state)->chunk); }

const kl_format kl_format_recordio = {.name = "recordio",
                                      .binary = true,
                                      .state_bytes = sizeof(recordio_state),
                                      .matches = is_recordio,
                                      .open = open_recordio,
                                      .cut = cut_recordio,
                                      .parse = parse_recordio,
                                      .release = release_recordio};

static void pack_snappy(kl_buf *out, kl_text payload) {
    kl_write_bytes(out, GO_SNAPPY, sizeof GO_SNAPPY - 1);
    for (size_t at = 0; at < payload.size; at += SNAPPY_FRAME_BYTES) {
        size_t size = KL_MIN(payload.size - at, SNAPPY_FRAME_BYTES),
               room = snappy_max_compressed_length(size);
        uint8_t *frame = kl_buf_extend(out, 8 + room);
        size_t packed = room;
        if (!frame) return;
        bool raw =
            snappy_compress(payload.at + at, size, (char *)frame + 8, &packed) != SNAPPY_OK || packed >= size;
        if (raw) memcpy(frame + 8, payload.at + at, packed = size);
        uint32_t fields[] = {(uint32_t)(packed + 4) << 8 | raw, kl_masked_crc32c(payload.at + at, size)};
        memcpy(frame, fields, sizeof fields);
        out->size -= room - packed;
    }
}

static void pack_gzip(kl_buf *out, kl_text payload) {
    z_stream z = {.next_in = (uint8_t *)payload.at, .avail_in = (unsigned)payload.size};
    if (deflateInit2(&z, Z_DEFAULT_COMPRESSION, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) != Z_OK) {
        out->failed = true;
        return;
    }
    z.avail_out = (unsigned)deflateBound(&z, payload.size);
    if ((z.next_out = kl_buf_extend(out, z.avail_out)) && deflate(&z, Z_FINISH) == Z_STREAM_END)
        out->size -= z.avail_out;
    else
        out->failed = true;
    deflateEnd(&z);
}

void kl_recordio_write_chunk(kl_buf *out, kl_text payload, uint32_t records,
                             kl_recordio_compressor compressor) {
    size_t start = out->size;
    kl_buf_extend(out, HEADER_BYTES);
    if (compressor == KL_RECORDIO_SNAPPY)
        pack_snappy(out, payload);
    else if (compressor == KL_RECORDIO_GZIP)
        pack_gzip(out, payload);
    else
        kl_write_bytes(out, payload.at, payload.size);
    if (out->failed) return;
    kl_text stored = {(const char *)out->data + start + HEADER_BYTES, out->size - start - HEADER_BYTES};
    uint32_t fields[] = {MAGIC, crc_of(stored), compressor, (uint32_t)stored.size, records};
    memcpy(out->data + start, fields, sizeof fields);
}
