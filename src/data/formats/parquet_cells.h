/* parquet_cells.h: Parquet's values as packed cells (column_block.h). A type that no kind of cell stands for
 * becomes the text that a CSV file would have, so that both files give the same records. */
#ifndef KL_DATA_FORMATS_PARQUET_CELLS_H
#define KL_DATA_FORMATS_PARQUET_CELLS_H

#include "data/formats/column_block.h"
#include "data/formats/parquet_metadata.h"

/* Appends a value, as kl_parquet_values_next gives it. Returns false if the type has no such value. */
bool kl_parquet_pack(const kl_parquet_type *type, kl_text value, kl_buf *out);
void kl_parquet_pack_text(kl_cell_kind kind, kl_text text, kl_buf *out);

/* Says whether the type's values are integers or floats that need no conversion. */
static inline bool kl_parquet_is_number(const kl_parquet_type *type) {
    return type->logical == KL_PARQUET_AS_STORED && type->physical != KL_PARQUET_FIXED_BYTES &&
           (type->width == 4 || type->width == 8);
}

/* Packs such a value as a cell, and returns its end. */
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

#endif
