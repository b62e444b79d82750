/* parquet_cells.h: Parquet's values as cells, in the packed form in which a block holds each column. A packed
 * cell is a tag, and then 8 bytes of number or a u32 length and text. A type that no kind of cell stands for
 * becomes the text that a CSV file would have, so that both files give the same records. */
#ifndef KL_DATA_FORMATS_PARQUET_CELLS_H
#define KL_DATA_FORMATS_PARQUET_CELLS_H

#include "data/formats/parquet_metadata.h"
#include "data/formats/row.h"

/* A tag is a kl_cell_kind or KL_PACKED_NULL, which has no cell. KL_PACKED_MORE is added if the next belongs
 * to the same list. */
enum { KL_PACKED_NULL = 0x7f, KL_PACKED_MORE = 0x80 };

/* Appends a value, as kl_parquet_values_next gives it. Returns false if the type has no such value. */
bool kl_parquet_pack(const kl_parquet_type *type, kl_text value, kl_buf *out);
void kl_parquet_pack_text(kl_cell_kind kind, kl_text text, kl_buf *out);

/* Says whether the type's values are integers or floats that need no conversion. */
static inline bool kl_parquet_is_number(const kl_parquet_type *type) {
    return type->logical == KL_PARQUET_AS_STORED && type->physical != KL_PARQUET_FIXED_BYTES &&
           (type->width == 4 || type->width == 8);
}

/* Packs such a value into 9 bytes, and returns their end. */
static inline uint8_t *kl_parquet_pack_number(kl_parquet_physical physical, const void *value, uint8_t *out) {
    *out++ = physical <= KL_PARQUET_INT64 ? KL_CELL_INTEGER : KL_CELL_REAL;
    union {
        int32_t integer;
        float real;
    } narrow;
    memcpy(&narrow, value, 4);
    if (physical == KL_PARQUET_INT32)
        memcpy(out, &(int64_t){narrow.integer}, 8);
    else if (physical == KL_PARQUET_FLOAT)
        memcpy(out, &(double){narrow.real}, 8);
    else
        memcpy(out, value, 8);
    return out + 8;
}

/* Reads a packed cell that this process wrote, and returns the next. Text is borrowed. */
static inline const uint8_t *kl_parquet_unpack(const uint8_t *at, kl_cell *cell) {
    uint8_t kind = *at++ & ~KL_PACKED_MORE;
    cell->kind = (kl_cell_kind)kind;
    if (kind == KL_PACKED_NULL) return at;
    if (kind == KL_CELL_INTEGER || kind == KL_CELL_REAL) {
        memcpy(&cell->integer, at, 8);
        return at + 8;
    }
    uint32_t size;
    memcpy(&size, at, 4);
    cell->text = (kl_text){(const char *)at + 4, size};
    return at + 4 + size;
}

#endif
