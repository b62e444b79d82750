#include "data/formats/binary_records.h"

static void add_frame(kl_input_block *block, uint64_t offset, uint32_t lost, kl_text bytes) {
    kl_write_u64(&block->bytes, offset);
    kl_write_u32(&block->bytes, lost);
    kl_write_u32(&block->bytes, (uint32_t)bytes.size);
    kl_write_bytes(&block->bytes, bytes.at, bytes.size);
}

void kl_frame_add(kl_input_block *block, uint64_t offset, kl_text bytes) {
    add_frame(block, offset, 0, bytes);
}

void kl_frame_add_damage(kl_input_block *block, uint64_t offset, uint32_t lost, const char *problem) {
    add_frame(block, offset, KL_MAX(lost, 1), kl_text_of(problem));
}

bool kl_frame_fits(const kl_input_block *block, size_t frames) {
    const kl_read_settings *settings = block->source->settings;
    return !block->last && !block->bytes.failed && block->bytes.size < settings->block_bytes &&
           frames < settings->block_records;
}

bool kl_frame_take(kl_input_block *block, kl_row *row) {
    kl_reader reader = {block->bytes.data + block->at, block->bytes.size - block->at, false};
    row->offset = kl_read_u64(&reader);
    uint32_t lost = kl_read_u32(&reader);
    kl_text bytes = kl_read_text(&reader, kl_read_u32(&reader));
    block->at = block->bytes.size - reader.left;
    row->line = block->lines;
    block->lines += KL_MAX(lost, 1);
    row->lost = 0;
    if (lost)
        kl_row_reject(row, "%.*s", (int)bytes.size, bytes.at);
    else
        row->bytes = bytes;
    row->lost = lost;
    return !lost;
}

uint64_t kl_read_uint(kl_reader *reader, size_t n, bool big_endian) {
    const uint8_t *bytes = kl_read_bytes(reader, n);
    uint64_t value = 0;
    for (size_t i = 0; bytes && i < n; i++) value = value << 8 | bytes[big_endian ? i : n - 1 - i];
    return value;
}

kl_cell kl_read_cell(kl_reader *reader, char kind, size_t n, bool big_endian, uint32_t column) {
    union {
        uint64_t bits;
        double wide;
        float narrow;
    } number = {kl_read_uint(reader, n, big_endian)};
    if (kind == 'f')
        return (kl_cell){
            .real = n == 4 ? number.narrow : number.wide, .column = column, .kind = KL_CELL_REAL};
    if (kind == 'i' && n && n < 8 && number.bits >> (8 * n - 1)) number.bits |= UINT64_MAX << 8 * n;
    return (kl_cell){.integer = (int64_t)number.bits, .column = column, .kind = KL_CELL_INTEGER};
}
