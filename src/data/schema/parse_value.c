#include "data/schema/parse_value.h"

#include <math.h>

#include "base/util.h"

bool kl_text_is_one_of(kl_text text, const char *const *words) {
    for (; *words; words++) {
        size_t i = 0;
        while (i < text.size && (*words)[i] &&
               (*words)[i] == (text.at[i] >= 'A' && text.at[i] <= 'Z' ? text.at[i] + 32 : text.at[i]))
            i++;
        if (i == text.size && !(*words)[i]) return true;
    }
    return false;
}

int kl_truth_read(kl_text text) {
    static const char *const trues[] = {"true", "1", "yes", "t", "y", "1.0", NULL};
    static const char *const falses[] = {"false", "0", "no", "f", "n", "0.0", NULL};
    return kl_text_is_one_of(text, trues) ? 1 : kl_text_is_one_of(text, falses) ? 0 : -1;
}

bool kl_null_is_a_word(kl_text text) {
    static const char *const words[] = {"none", "na", "nil", "missing", "-", "--", ".", NULL};
    return kl_text_is_one_of(text, words);
}

/* Removes an affix from one end of the text, unless nothing else would be left. */
static bool strip(kl_text *text, const char *affix, bool front) {
    size_t size = strlen(affix);
    if (text->size <= size || memcmp(front ? text->at : text->at + text->size - size, affix, size) != 0)
        return false;
    text->at += front ? size : 0;
    text->size -= size;
    return true;
}

static void strip_space(kl_text *text, bool front) {
    static const char *const spaces[] = {" ", "\xc2\xa0", "\xe2\x80\xaf"};
    for (size_t i = 0; i < KL_COUNT(spaces); i++)
        while (strip(text, spaces[i], front)) continue;
}

static const char *strip_unit(kl_text *text, bool front) {
    static const char *const units[] = {"US$", "R$",  "A$",  "C$",  "$",   "€",   "£",   "¥",   "₹",
                                        "₩",   "₽", "₺",   "zł",  "USD", "EUR", "GBP", "JPY", "CHF",
                                        "CAD", "AUD", "CNY", "INR", "BRL", "SEK", "%"};
    for (size_t i = 0; i < KL_COUNT(units); i++) {
        if ((front && *units[i] == '%') || !strip(text, units[i], front)) continue;
        strip_space(text, front);
        return units[i];
    }
    return NULL;
}

/* Money often has another decimal mark than the file's bare numbers, so the file's mark and the currency's
 * custom only decide between 1,234 and 1.234. */
static kl_reading read_figures(kl_text text, kl_mark mark, const char *unit, bool trails, double *out) {
    kl_reading reading = kl_number_read(text, KL_MARK_EITHER, out);
    if (reading != KL_NUMBER_AMBIGUOUS) return reading == KL_NUMBER ? reading : KL_NUMBER_TEXT;
    bool comma = mark == KL_MARK_COMMA ? strcmp(unit, "$") != 0 : trails && !strcmp(unit, "€");
    if (mark != KL_MARK_COMMA && memchr(text.at, ',', text.size)) comma = false;
    return kl_number_read(text, comma || !strcmp(unit, "R$") ? KL_MARK_COMMA : KL_MARK_POINT, out);
}

kl_reading kl_amount_read(kl_text text, kl_mark mark, double *out, const char **unit) {
    static const char *const undefined[] = {"inf",     "infinity", "∞",     "1.#inf", "1.#ind", "#div/0!",
                                            "#value!", "#num!",    "#ref!", "#name?", "#null!", NULL};
    bool bracketed = kl_text_starts(text, "(") && strip(&text, ")", false) && strip(&text, "(", true);
    bool negative = bracketed || strip(&text, "-", true) || strip(&text, "−", true);
    if (!negative) strip(&text, "+", true);
    *unit = NULL;
    if (kl_text_is_one_of(text, undefined)) return KL_NUMBER_MISSING;
    bool trails = !(*unit = strip_unit(&text, true));
    if (trails) *unit = strip_unit(&text, false);
    if (!*unit && !bracketed) return KL_NUMBER_TEXT;
    /* Accounting formats write a negative amount as $(5.00), and zero as $ -. */
    if (kl_text_starts(text, "(") && strip(&text, ")", false)) negative = strip(&text, "(", true);
    if (*unit && kl_text_is(text, "-")) text = kl_text_of("0");
    if (read_figures(text, mark, *unit ? *unit : "", trails, out) != KL_NUMBER) return KL_NUMBER_TEXT;
    if (negative) *out = -fabs(*out);
    if (*unit && **unit == '%') *out /= 100;
    return KL_NUMBER;
}
