/* parse_number.h: numbers as people write them, whatever the process's locale. */
#ifndef KL_DATA_FORMATS_PARSE_NUMBER_H
#define KL_DATA_FORMATS_PARSE_NUMBER_H

#include "data/formats/text.h"

typedef enum {
    KL_MARK_POINT,  /* 1,234.5 */
    KL_MARK_COMMA,  /* 1.234,5 */
    KL_MARK_LIKELY, /* Both marks are accepted; 1.234 has a decimal point, and 1,234 is ambiguous. */
    KL_MARK_EITHER, /* Both marks are accepted; 1.234 and 1,234 are ambiguous. */
} kl_mark;

typedef enum {
    KL_NUMBER,
    KL_NUMBER_MISSING, /* The text is empty, or a word such as NA. */
    KL_NUMBER_AMBIGUOUS,
    KL_NUMBER_TEXT,
} kl_reading;

kl_reading kl_number_read_slowly(kl_text text, kl_mark mark, double *out);

/* Sets *out only if it returns KL_NUMBER. The value is correctly rounded, and may be infinite. */
static inline kl_reading kl_number_read(kl_text text, kl_mark mark, double *out) {
    if (!text.size) return KL_NUMBER_MISSING;
    if (text.size > 15) return kl_number_read_slowly(text, mark, out);
    int64_t whole = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned digit = (unsigned char)text.at[i] - (unsigned)'0';
        if (digit > 9) return kl_number_read_slowly(text, mark, out);
        whole = whole * 10 + digit;
    }
    *out = (double)whole;
    return KL_NUMBER;
}

/* Accepts only digits. Returns false if there are none, or if the value does not fit. */
bool kl_number_read_u64(kl_text text, uint64_t *out);

typedef struct {
    char text[32];
} kl_digits;

/* Returns a short text that reads back as exactly `value`. An integer has no decimal point. */
kl_digits kl_number_spell(double value);

#endif
