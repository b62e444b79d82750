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

static bool parse_as(kl_payload payload, kl_text bytes, kl_row *row) {
    row->cells.count = row->names.count = 0;
    row->lost = 0;
    if (payload == KL_PAYLOAD_EXAMPLE) return kl_example_parse(bytes, row);
    if (payload == KL_PAYLOAD_PICKLE) return kl_pickle_parse(bytes, row);
    return kl_row_add_name(row, kl_text_of("record")) &&
           kl_row_add(row, (kl_cell){.text = bytes, .kind = KL_CELL_STRING});
}

void kl_payload_find(kl_source *source, const kl_input_block *block) {
    kl_input_block copy = *block;
    kl_row row = {0};
    bool found = false;
    /* One odd record at the start is a bad record, not another kind of file. */
    for (int tries = 0; !found && tries < 8 && copy.at < copy.bytes.size;) {
        if (!kl_frame_take(&copy, &row) || !row.bytes.size) continue;
        source->payload = row.bytes.at[0] == '\n' ? KL_PAYLOAD_EXAMPLE : KL_PAYLOAD_PICKLE;
        found = parse_as(source->payload, row.bytes, &row);
        if (!found && !tries++)
            kl_buf_printf(&source->remark,
                          "its records are neither tf.train.Example nor pickles of plain data "
                          "(%s), so each is read as one string",
                          row.problem);
    }
    if (found) source->remark.size = 0;
    if (source->remark.size) source->payload = KL_PAYLOAD_OPAQUE;
    source->unlabelled = source->payload == KL_PAYLOAD_OPAQUE;
    static const char *const names[] = {"strings", "tf.train.Example", "pickles"};
    kl_buf_printf(&source->how, " of %s", names[source->payload]);
    kl_row_free(&row);
}

bool kl_payload_parse(const kl_source *source, kl_input_block *block, kl_row *row) {
    if (kl_frame_take(block, row)) parse_as(source->payload, row->bytes, row);
    return true;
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
