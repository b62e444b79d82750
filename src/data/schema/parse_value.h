/* parse_value.h: the spellings of money, of measures, of true and false, and of null. */
#ifndef KL_DATA_SCHEMA_PARSE_VALUE_H
#define KL_DATA_SCHEMA_PARSE_VALUE_H

#include "data/formats/parse_number.h"

/* Reads what kl_number_read takes for text: $1,200.50, (3 EUR) and 12% are numbers, and infinities and a
 * spreadsheet's errors are missing. *unit is the currency or percent sign as written, or NULL. */
kl_reading kl_amount_read(kl_text text, kl_mark mark, double *out, const char **unit);

/* A currency, a percent sign or a unit of measure. It is empty if there is none. */
typedef struct {
    char text[16];
} kl_unit;

#define KL_DURATION_UNIT "h:mm:ss"

/* Gives the unit that kl_amount_read found. A code and its sign, such as EUR and €, give the same. */
kl_unit kl_unit_of(const char *written);

/* Reads a number with any short unit after it, such as 1,200 km, or a duration such as 41:05:30 or
 * 3 days 04:05:00, in seconds. One such cell could as well be a code, so only a column can vouch for it. */
bool kl_measure_read(kl_text text, kl_mark mark, double *out, kl_unit *unit);

/* Returns 1 for true, yes, t, y or 1 in any letter case, 0 for their opposites, and otherwise -1. */
int kl_truth_read(kl_text text);

/* This cheap test passes every text that kl_text_is_null does. */
static inline bool kl_text_may_be_null(kl_text text) {
    if (!text.size || text.size > 7) return !text.size;
    char first = *text.at | 0x20;
    return first == 'n'   ? text.size <= 4
           : first == 'm' ? text.size == 7
                          : first < '0' || strchr("<?|", first);
}

/* Says whether the text is empty, or a word such as NULL, \N or NA. */
static inline bool kl_text_is_null(kl_text text) {
    double unused;
    return kl_text_may_be_null(text) && kl_number_read(text, KL_MARK_POINT, &unused) == KL_NUMBER_MISSING;
}

/* Says whether a null could also be a class's name, as None and NA could, but not NULL or \N. */
bool kl_null_is_a_word(kl_text text);

/* Says whether the text is one of the lower-case `words`, in any letter case. A NULL ends them. */
bool kl_text_is_one_of(kl_text text, const char *const *words);

#endif
