/* binary_records.h: what the binary formats share. Their blocks hold frames: a record's bytes, or word of
 * lost records. */
#ifndef KL_DATA_FORMATS_BINARY_RECORDS_H
#define KL_DATA_FORMATS_BINARY_RECORDS_H

#include "data/formats/format.h"

void kl_frame_add(kl_input_block *block, uint64_t offset, kl_text bytes);
void kl_frame_add_damage(kl_input_block *block, uint64_t offset, uint32_t lost, const char *problem);
/* Whether a block of that many frames has room for another. */
bool kl_frame_fits(const kl_input_block *block, size_t frames);
/* Takes the next frame: sets the row's place, and its bytes or its problem. True if it has bytes. */
bool kl_frame_take(kl_input_block *block, kl_row *row);

/* The checksum of TFRecord and of Snappy's frames. */
static inline uint32_t kl_masked_crc32c(const void *bytes, size_t n) {
    uint32_t crc = kl_crc32c(0, bytes, n);
    return (crc >> 15 | crc << 17) + 0xa282ead8U;
}

static inline kl_reader kl_text_reader(kl_text text) {
    return (kl_reader){(const uint8_t *)text.at, text.size, false};
}

/* Empty once failed. */
static inline kl_text kl_read_text(kl_reader *reader, size_t n) {
    const uint8_t *bytes = kl_read_bytes(reader, n);
    return bytes ? (kl_text){(const char *)bytes, n} : (kl_text){"", 0};
}

/* An unsigned number of n bytes, 8 at most; 0 once failed. */
uint64_t kl_read_uint(kl_reader *reader, size_t n, bool big_endian);
/* A number of n bytes that is 'f'loating (4 or 8), 'i'nteger or 'u'nsigned, as a cell of `column`. */
kl_cell kl_read_cell(kl_reader *reader, char kind, size_t n, bool big_endian, uint32_t column);

#endif
