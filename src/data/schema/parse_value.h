/* parse_value.h: the spellings of money, of true and false, and of null. */
#ifndef KL_DATA_SCHEMA_PARSE_VALUE_H
#define KL_DATA_SCHEMA_PARSE_VALUE_H

#include "data/formats/parse_number.h"

/* Reads what kl_number_read takes for text: $1,200.50, (3 EUR) and 12% are numbers, and infinities and a
 * spreadsheet's errors are missing. *unit is the currency or percent sign as written, or NULL. */
kl_reading kl_amount_read(kl_text text, kl_mark mark, double *out, const char **unit);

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
