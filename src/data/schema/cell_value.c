#include "data/schema/cell_value.h"

#include "data/schema/parse_value.h"

static kl_reading read_time(const kl_column *column, const kl_cell *cell, kl_mark mark, double *seconds) {
    double number;
    kl_reading reading = kl_cell_figures(cell, mark, &number);
    if (reading == KL_NUMBER_TEXT) {
        kl_time time;
        reading = kl_time_read(cell->text, column->order, &time);
        *seconds = time.seconds;
        return reading;
    }
    if (reading != KL_NUMBER || kl_time_from_digits(number, seconds)) return reading;
    if (number == 0 || number == -1) return KL_NUMBER_MISSING;
    if (column->origin != 0 && kl_time_from_serial(number, seconds)) return KL_NUMBER;
    /* Among dates, a small number is more likely a wrong date than a moment of the early 1970s. */
    bool unix_time = fabs(number) < 1e20 && (column->named || fabs(number) >= 1e8);
    *seconds = kl_time_from_unix(number);
    return unix_time ? KL_NUMBER : KL_NUMBER_TEXT;
}

kl_reading kl_cell_number(const kl_column *column, const kl_cell *cell, kl_mark mark, double *value) {
    if (column->kind == KL_COLUMN_TIME) return read_time(column, cell, mark, value);
    kl_reading reading = kl_cell_figures(cell, mark, value);
    if (column->plain) return reading;
    if (cell->kind == KL_CELL_REAL && isinf(*value)) return KL_NUMBER_MISSING;
    if (reading != KL_NUMBER_TEXT) return reading;
    if (column->boolean && (*value = kl_truth_read(cell->text)) >= 0) return KL_NUMBER;
    const char *written;
    reading = kl_amount_read(cell->text, mark, value, &written);
    if (!*column->unit.text || (reading != KL_NUMBER_TEXT && !written)) return reading;
    kl_unit unit;
    if (reading == KL_NUMBER)
        unit = kl_unit_of(written);
    else if (!kl_measure_read(cell->text, mark, value, &unit))
        return KL_NUMBER_TEXT;
    return strcmp(unit.text, column->unit.text) ? KL_NUMBER_TEXT : KL_NUMBER;
}

/* Text is simple if it is ASCII with no point, comma, plus or NUL. It then needs no normalising. */
static inline bool is_simple(kl_text text) {
    uint64_t special = 0;
    if (text.size < 8) {
        for (size_t i = 0; i < text.size; i++) {
            uint8_t c = (uint8_t)text.at[i];
            special |= (c >= 0x80) | ((c | 2) == '.') | (c == '+') | !c;
        }
        return !special;
    }
    for (size_t at = 0;; at += 8) {
        uint64_t word;
        memcpy(&word, text.at + KL_MIN(at, text.size - 8), 8);
        special |= kl_special_bytes(word);
        if (at + 8 >= text.size) return !special;
    }
}

static kl_text spell(double value, kl_buf *scratch) {
    return kl_text_normalise(kl_text_of(kl_number_spell(value).text), scratch);
}

/* Every id of a Parquet file comes this way, and printf would take most of the time. */
static kl_text spell_integer(int64_t value, int digits, kl_buf *scratch) {
    enum { ROOM = 24 };
    scratch->size = 0;
    char *at = (char *)kl_buf_extend(scratch, ROOM);
    if (!at) return kl_text_of("");
    char *end = at += ROOM - 1;
    *end = '\0';
    for (uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value; rest || end - at < digits;
         rest /= 10)
        *--at = (char)('0' + rest % 10);
    if (value < 0) *--at = '-';
    return (kl_text){at, (size_t)(end - at)};
}

kl_text kl_cell_spelling(const kl_cell *cell, kl_mark mark, bool number, kl_buf *scratch) {
    if (cell->kind == KL_CELL_REAL) return isnan(cell->real) ? kl_text_of("") : spell(cell->real, scratch);
    if (cell->kind == KL_CELL_INTEGER) return spell_integer(cell->integer, 1, scratch);
    if (is_simple(cell->text)) return cell->text;
    kl_text text = kl_text_normalise(cell->text, scratch);
    char *comma = number && mark != KL_MARK_POINT ? memchr(text.at, ',', text.size) : NULL;
    if (comma && !memchr(text.at, '.', text.size)) *comma = '.';
    return text;
}

kl_text kl_without_zero_decimals(kl_text number) {
    kl_text whole, decimals;
    if (!kl_text_split(number, '.', &whole, &decimals)) return number;
    while (decimals.size && decimals.at[decimals.size - 1] == '0') decimals.size--;
    return decimals.size ? number : whole;
}

/* It is digits as a program writes them: with no sign, exponent, thousands mark or leading zero. */
static bool is_bare(kl_text number) {
    kl_text whole = kl_without_zero_decimals(number);
    return kl_number_read_u64(whole, &(uint64_t){0}) && (whole.size == 1 || *whole.at != '0');
}

/* "12.0" becomes "12", because pandas writes an integer column that way once a value is missing. "007" and
 * "1.10" stay as they are. A number gets back the leading zeros that its column had in training. */
kl_text kl_category_of(const kl_column *column, const kl_cell *cell, kl_mark mark, kl_buf *scratch) {
    double value;
    if (column->digits && cell->kind != KL_CELL_STRING && kl_cell_figures(cell, mark, &value) == KL_NUMBER &&
        value >= 0 && value == floor(value)) {
        if (cell->kind == KL_CELL_INTEGER) return spell_integer(cell->integer, column->digits, scratch);
        if (value < 0x1p53 && (cell->kind == KL_CELL_REAL || is_bare(cell->text)))
            return spell_integer((int64_t)value, column->digits, scratch);
    }
    if (kl_cell_has_text(cell) && is_simple(cell->text)) return cell->text;
    bool number = cell->kind == KL_CELL_TEXT && cell->text.at[0] != '+' &&
                  kl_number_read(cell->text, mark, &value) == KL_NUMBER;
    if (number && !column->plain && fabs(value) >= 0x1p53)
        return kl_without_zero_decimals(kl_cell_spelling(cell, mark, true, scratch));
    if (number && fabs(value) <= 0x1p53 && value == floor(value) && (cell->text.at[0] != '0' || value == 0))
        return spell(value, scratch);
    return kl_cell_spelling(cell, mark, number, scratch);
}
