/* column_block.h: the blocks of a columnar format. A block is a kl_column_block, and then the packed cells of
 * one column after another. A packed cell is a tag and 8 bytes, which hold a number, or a short text and
 * zeros. Only a longer text takes more: its tag is followed by a u32 size and the text. */
#ifndef KL_DATA_FORMATS_COLUMN_BLOCK_H
#define KL_DATA_FORMATS_COLUMN_BLOCK_H

#include "data/formats/row.h"

typedef struct {
    uint32_t rows, count;
    struct {
        uint32_t column, offset; /* Parsing moves the offset to the column's next cell. */
    } cursors[];
} kl_column_block;

/* A tag is KL_PACKED_NULL, which has no cell, or a kl_cell_kind up to KL_CELL_REAL. A text adds its size
 * times KL_PACKED_SIZE, or KL_PACKED_LONG. KL_PACKED_MORE is added if the next cell belongs to the same list.
 */
enum { KL_PACKED_SIZE = 4, KL_PACKED_LONG = 0x40, KL_PACKED_NULL = 0x3f, KL_PACKED_MORE = 0x80 };
enum { KL_PACKED_BYTES = 9 }; /* No packed cell is shorter. */

static inline size_t kl_packed_text_bytes(size_t size) { return size <= 8 ? KL_PACKED_BYTES : 5 + size; }

/* These write a packed cell, and return its end. */
static inline uint8_t *kl_pack_word(unsigned tag, uint64_t word, uint8_t *out) {
    *out = (uint8_t)tag;
    memcpy(out + 1, &word, 8);
    return out + KL_PACKED_BYTES;
}

static inline uint8_t *kl_pack_text(kl_cell_kind kind, kl_text text, uint8_t *out) {
    if (text.size > 8) {
        *out = (uint8_t)(kind | KL_PACKED_LONG);
        memcpy(out + 1, &(uint32_t){(uint32_t)text.size}, 4);
        memcpy(out + 5, text.at, text.size);
        return out + 5 + text.size;
    }
    uint64_t word = 0;
    if (text.size == 8) memcpy(&word, text.at, 8);
    for (size_t i = text.size % 8; i--;) word = word << 8 | (uint8_t)text.at[i];
    return kl_pack_word(kind + (unsigned)text.size * KL_PACKED_SIZE, word, out);
}

/* Reads a packed cell that this process wrote, and returns the next. Text is borrowed. */
static inline const uint8_t *kl_unpack_cell(const uint8_t *at, kl_cell *cell) {
    unsigned tag = *at & ~KL_PACKED_MORE;
    cell->kind = (kl_cell_kind)(tag % KL_PACKED_SIZE);
    if (tag & KL_PACKED_LONG) {
        uint32_t size;
        memcpy(&size, at + 1, 4);
        cell->text = (kl_text){(const char *)at + 5, size};
        return at + 5 + size;
    }
    if (cell->kind <= KL_CELL_STRING)
        cell->text = (kl_text){(const char *)at + 1, tag / KL_PACKED_SIZE};
    else
        memcpy(&cell->integer, at + 1, 8);
    return at + KL_PACKED_BYTES;
}

#endif
