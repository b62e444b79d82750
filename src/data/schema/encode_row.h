/* encode_row.h: checks a row's cells against the columns, and encodes them as a record. */
#ifndef KL_DATA_SCHEMA_ENCODE_ROW_H
#define KL_DATA_SCHEMA_ENCODE_ROW_H

#include <float.h>

#include "data/schema/cell_value.h"
#include "data/schema/parse_value.h"
#include "data/schema/record_encoding.h"

/* Returns the index, among the encoding's columns, of a cell's column, or -1. */
int32_t kl_encoding_column(const kl_encoding *encoding, const kl_source *source, const kl_row *row,
                           uint32_t column);

/* Each thread has its own encoder. Zeroed is ready, and the owner frees it. */
typedef struct {
    kl_buf scratch;
    KL_LIST(uint64_t) keys; /* Those of the list or text that is being encoded. */
    /* The last record's label as written. It is valid until the next, and empty in a scan. */
    kl_text spelling;
    bool misfit;  /* The last row was rejected, but might fit columns of other kinds. */
    bool unknown; /* The last row was rejected for a column that the encoding lacks. */
} kl_encoder;

/* Appends a good row's record to `out`, or rejects the row and gives false. */
bool kl_encode(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
               kl_buf *out);
/* Encodes a cell that is alone in its column into the record at `start` of `out`, or rejects the row. A NULL
 * cell is a missing one. The column must be read, and must not be of a kind that has entries. */
bool kl_encode_cell(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
                    const kl_column *column, const kl_cell *cell, kl_buf *out, size_t start);
void kl_encoder_free(kl_encoder *encoder);
/* Gives false. A rounded id would pass for one that the model has not seen, or for its neighbour. */
bool kl_reject_rounded_id(kl_row *row, const kl_column *column);

static inline bool kl_has_spellings(const kl_encoding *encoding, const kl_column *column) {
    return encoding->spellings.count && column->categories.count;
}

/* Returns a mask of a word's lowest `size` bytes. */
static inline uint64_t kl_low_bytes(size_t size) {
    static const uint64_t masks[] = {
        0, 0xff, 0xffff, 0xffffff, 0xffffffff, 0xffffffffff, 0xffffffffffff, 0xffffffffffffff, UINT64_MAX};
    return masks[size];
}

/* The fast paths write a common cell's value, and return false for any other. This one takes a category of up
 * to eight bytes, in a column with neither truths nor spellings. It loads eight bytes whatever the size. */
__attribute__((always_inline)) static inline bool kl_put_short_category(kl_text text, uint64_t seed,
                                                                        uint8_t *out) {
    uint64_t word, mask = kl_low_bytes(text.size);
    memcpy(&word, text.at, 8);
    if (kl_special_bytes(word) & mask || (text.size && kl_text_may_be_null(text))) return false;
    memcpy(out, &(uint64_t){kl_short_key(word & mask, text.size, seed)}, 8);
    return true;
}

static inline bool kl_put_float(double value, uint8_t *out) {
    if (!(fabs(value) <= FLT_MAX)) return false;
    memcpy(out, &(float){(float)value + 0.0F}, 4);
    return true;
}

#endif
