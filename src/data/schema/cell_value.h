/* cell_value.h: what one cell means in a column of a known kind: a number, a time or a category. */
#ifndef KL_DATA_SCHEMA_CELL_VALUE_H
#define KL_DATA_SCHEMA_CELL_VALUE_H

#include "data/schema/columns.h"

static inline bool kl_cell_has_text(const kl_cell *cell) {
    return cell->kind == KL_CELL_TEXT || cell->kind == KL_CELL_STRING;
}

/* Reads a cell as a bare number, whatever its column. */
static inline kl_reading kl_cell_figures(const kl_cell *cell, kl_mark mark, double *value) {
    if (kl_cell_has_text(cell))
        return kl_number_read(cell->text, cell->kind == KL_CELL_TEXT ? mark : KL_MARK_POINT, value);
    *value = cell->kind == KL_CELL_REAL ? cell->real : (double)cell->integer;
    return isnan(*value) ? KL_NUMBER_MISSING : KL_NUMBER;
}

/* Reads a cell in any spelling that its column accepts. A time gives seconds since 1970. */
kl_reading kl_cell_number(const kl_column *column, const kl_cell *cell, kl_mark mark, double *value);

#define KL_EACH_BYTE 0x0101010101010101U

/* Returns 0 if all eight bytes are ASCII, with no point, comma, plus or NUL. Such text is its own canonical
 * spelling. */
static inline uint64_t kl_special_bytes(uint64_t word) {
    const uint64_t ones = KL_EACH_BYTE;
    return (word | (((word | 2 * ones) ^ '.' * ones) - ones) | ((word ^ '+' * ones) - ones) | (word - ones)) &
           0x80 * ones;
}

/* These two return text that may lie in `scratch`. The first spells a cell as it was written, but with a
 * decimal point if it is a `number`. The second gives the canonical spelling of a category. */
kl_text kl_cell_spelling(const kl_cell *cell, kl_mark mark, bool number, kl_buf *scratch);
kl_text kl_category_of(const kl_column *column, const kl_cell *cell, kl_mark mark, kl_buf *scratch);
/* Gives "12" of "12.00", also for a number that is too long for a double. */
kl_text kl_without_zero_decimals(kl_text number);

#endif
