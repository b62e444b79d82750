/* tfrecord.c: each record is a u64 length, the length's masked CRC-32C, the bytes, and theirs. */
#include "data/formats/record_payload.h"

enum { HEADER_BYTES = 12, FOOTER_BYTES = 4 };

static bool is_tfrecord(kl_text head) {
    kl_reader reader = kl_text_reader(head);
    const uint8_t *length = kl_read_bytes(&reader, 8);
    uint32_t crc = kl_read_u32(&reader);
    return !reader.failed && crc == kl_masked_crc32c(length, 8);
}

static kl_code open_tfrecord(kl_source *source, kl_error *err) {
    (void)err;
    kl_buf_printf(&source->how, "TFRecord");
    return KL_OK;
}

static kl_code cut_record(kl_source *s, kl_input_block *block, kl_error *err) {
    unsigned long long offset = kl_stream_offset(s->stream);
    kl_text bytes;
    if (kl_stream_peek(s->stream, HEADER_BYTES, &bytes, err)) return err->code;
    if (bytes.size == HEADER_BYTES && !is_tfrecord(bytes))
        return kl_fail(
            err, KL_EDATA, 0,
            "%s, offset %llu: a record's length fails its checksum, so the rest of the file cannot be "
            "found; copy or write it again",
            s->path, offset);
    kl_reader reader = kl_text_reader(bytes);
    uint64_t length = kl_read_u64(&reader);
    if (bytes.size == HEADER_BYTES && length > KL_MAX_RECORD_BYTES)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, offset %llu: a record of %llu bytes is over the limit of %d MiB", s->path, offset,
                       (unsigned long long)length, KL_MAX_RECORD_BYTES >> 20);
    if (bytes.size == HEADER_BYTES &&
        kl_stream_peek(s->stream, HEADER_BYTES + length + FOOTER_BYTES, &bytes, err))
        return err->code;
    reader = kl_text_reader(bytes);
    kl_read_bytes(&reader, HEADER_BYTES);
    kl_text record = kl_read_text(&reader, length);
    uint32_t crc = kl_read_u32(&reader);
    block->last = reader.failed;
    if (!reader.failed && crc == kl_masked_crc32c(record.at, record.size))
        kl_frame_add(block, offset, record);
    else if (bytes.size)
        kl_frame_add_damage(block, offset, 1,
                            reader.failed ? "the file is cut short" : "the record fails its checksum");
    kl_stream_skip(s->stream, bytes.size);
    return KL_OK;
}

static kl_code cut_tfrecord(kl_source *source, kl_input_block *block, kl_error *err) {
    bool first = !kl_stream_offset(source->stream);
    for (size_t frames = 0; kl_frame_fits(block, frames); frames++)
        if (cut_record(source, block, err)) return err->code;
    if (first && !block->bytes.failed)
        *(kl_payload *)source->state = kl_payload_detect(source, block, KL_PAYLOAD_EXAMPLE);
    return KL_OK;
}

static bool parse_tfrecord(const kl_source *source, kl_input_block *block, kl_row *row) {
    return kl_payload_parse(*(const kl_payload *)source->state, block, row);
}

const kl_format kl_format_tfrecord = {.name = "tfrecord",
                                      .binary = true,
                                      .state_bytes = sizeof(kl_payload),
                                      .matches = is_tfrecord,
                                      .open = open_tfrecord,
                                      .cut = cut_tfrecord,
                                      .parse = parse_tfrecord};
