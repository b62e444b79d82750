/* binary_records.h: what the binary formats share. Their blocks hold frames, and each frame has either one
 * record's bytes or a report of records that were lost to damage. */
#ifndef KL_DATA_FORMATS_BINARY_RECORDS_H
#define KL_DATA_FORMATS_BINARY_RECORDS_H

#include "data/formats/format.h"

void kl_frame_add(kl_input_block *block, uint64_t offset, kl_text bytes);
void kl_frame_add_damage(kl_input_block *block, uint64_t offset, uint32_t lost, const char *problem);
/* Says whether a block that holds `frames` frames has room for another. */
bool kl_frame_fits(const kl_input_block *block, size_t frames);
/* Takes the next frame, and sets the row's position and either its bytes or its problem. Returns true if the
 * frame holds a record. */
bool kl_frame_take(kl_input_block *block, kl_row *row);

/* TFRecord and Snappy's framing format both use this checksum. */
static inline uint32_t kl_masked_crc32c(const void *bytes, size_t n) {
    uint32_t crc = kl_crc32c(0, bytes, n);
    return (crc >> 15 | crc << 17) + 0xa282ead8U;
}

static inline kl_reader kl_text_reader(kl_text text) {
    return (kl_reader){(const uint8_t *)text.at, text.size, false};
}

/* Borrows the next n bytes. The result is empty once the reader has failed. */
static inline kl_text kl_read_text(kl_reader *reader, size_t n) {
    const uint8_t *bytes = kl_read_bytes(reader, n);
    return bytes ? (kl_text){(const char *)bytes, n} : (kl_text){"", 0};
}

/* Reads an unsigned number of up to 8 bytes. Returns 0 once the reader has failed. */
uint64_t kl_read_uint(kl_reader *reader, size_t n, bool big_endian);
/* Reads a number of n bytes as a cell of `column`. `kind` is NumPy's letter: 'f' for a float of 4 or 8 bytes,
 * 'i' for a signed integer and 'u' for an unsigned one. */
kl_cell kl_read_cell(kl_reader *reader, char kind, size_t n, bool big_endian, uint32_t column);

#endif
