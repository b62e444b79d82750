#include "data/schema/parse_value.h"

#include <math.h>
#include <stdio.h>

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
    /* SAP and mainframes put the minus last. Without decimals, it is more likely a grade or an open range. */
    bool has_cents = text.size > 4 && (text.at[text.size - 4] == '.' || text.at[text.size - 4] == ',');
    bool minus_last = !negative && has_cents && strip(&text, "-", false);
    *unit = NULL;
    if (kl_text_is_one_of(text, undefined)) return KL_NUMBER_MISSING;
    bool trails = !(*unit = strip_unit(&text, true));
    if (trails) *unit = strip_unit(&text, false);
    if (!*unit && !bracketed && !minus_last) return KL_NUMBER_TEXT;
    /* Accounting formats write a negative amount as $(5.00), and zero as $ -. */
    if (kl_text_starts(text, "(") && strip(&text, ")", false)) negative = strip(&text, "(", true);
    if (*unit && kl_text_is(text, "-")) text = kl_text_of("0");
    if (read_figures(text, mark, *unit ? *unit : "", trails, out) != KL_NUMBER) return KL_NUMBER_TEXT;
    if (negative || minus_last) *out = -fabs(*out);
    if (*unit && **unit == '%') *out /= 100;
    return KL_NUMBER;
}

kl_unit kl_unit_of(const char *written) {
    static const char *const signs[][2] = {{"USD", "$"},  {"US$", "$"},  {"EUR", "€"},
                                           {"GBP", "£"},  {"JPY", "¥"},  {"INR", "₹"},
                                           {"BRL", "R$"}, {"CAD", "C$"}, {"AUD", "A$"}};
    for (size_t i = 0; i < KL_COUNT(signs); i++)
        if (!strcmp(written, signs[i][0])) written = signs[i][1];
    kl_unit unit;
    snprintf(unit.text, sizeof unit.text, "%s", written);
    return unit;
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

/* Days are written as pandas, Python and Postgres write them. Their sign is not that of the clock after them.
 */
static bool read_duration(kl_text text, double *seconds) {
    double days = 0, sign = 1, last;
    kl_text part, rest;
    if (kl_text_split(text, ' ', &part, &rest)) {
        if (kl_number_read(part, KL_MARK_POINT, &days) != KL_NUMBER || !strip(&rest, "day", true))
            return false;
        for (const char *const *affix = (const char *const[]){"s", ",", " ", "+", NULL}; *affix; affix++)
            strip(&rest, *affix, true);
        text = rest;
    }
    if (strip(&text, "-", true)) sign = -1;
    double minutes = 0;
    size_t parts = 0;
    for (uint64_t count; kl_text_split(text, ':', &part, &rest); text = rest) {
        if (!kl_number_read_u64(part, &count) || ++parts > 2 || (parts == 2 && count >= 60)) return false;
        minutes = 60 * minutes + (double)count;
    }
    if (!parts || text.size < 2 || !is_digit(text.at[0]) || !is_digit(text.at[1]) ||
        kl_number_read(text, KL_MARK_POINT, &last) != KL_NUMBER || last >= 60)
        return false;
    *seconds = 86400 * days + sign * (60 * minutes + last);
    return true;
}

bool kl_measure_read(kl_text text, kl_mark mark, double *out, kl_unit *unit) {
    *unit = (kl_unit){KL_DURATION_UNIT};
    if (read_duration(text, out)) return true;
    /* The last digit of m2 or cm3 belongs to the unit. */
    size_t end = text.size - (text.size > 2 && text.at[text.size - 2] == 'm');
    while (end && !is_digit(text.at[end - 1])) end--;
    kl_text name = {text.at + end, text.size - end};
    strip_space(&name, true);
    if (!end || !name.size || name.size >= sizeof unit->text || memchr(name.at, 0, name.size) ||
        !kl_text_is_utf8(name))
        return false;
    *unit = (kl_unit){0};
    memcpy(unit->text, name.at, name.size);
    return read_figures((kl_text){text.at, end}, mark, "", true, out) == KL_NUMBER;
}
