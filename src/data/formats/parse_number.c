#include "data/formats/parse_number.h"

#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"

enum { LONGEST_NUMBER = 400 };

static locale_t c_locale;
static void make_c_locale(void) { c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0); }

static locale_t plain_locale(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_c_locale);
    return c_locale;
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

/* The significant digits of a number, without its marks. */
typedef struct {
    char digits[LONGEST_NUMBER + 16];
    size_t count;
    uint64_t whole; /* It is the digits' value as long as there are at most 19. */
    int exponent;
} decimal;

static size_t take_digits(const char **at, const char *end, decimal *s) {
    const char *start = *at, *c = start;
    size_t count = s->count;
    uint64_t whole = s->whole;
    for (; c < end && is_digit(*c); c++) {
        s->digits[count++] = *c;
        whole = whole * 10 + (uint64_t)(*c - '0');
    }
    s->count = count;
    s->whole = whole;
    *at = c;
    return (size_t)(c - start);
}

/* Returns the length of the thousands separator at `at`, or 0. It may be the mark that is not the decimal
 * one, an apostrophe, or a kind of space. */
static size_t grouping(const char *at, const char *end, char mark) {
    size_t left = (size_t)(end - at);
    if (left < 4 || *at == mark) return 0;
    if (*at == '.' || *at == ',' || *at == '\'' || *at == ' ') return 1;
    if (!memcmp(at, "\xc2\xa0", 2)) return 2;
    return !memcmp(at, "\xe2\x80\xaf", 3) || !memcmp(at, "\xe2\x80\x89", 3) ? 3 : 0;
}

static bool take_exponent(const char **at, const char *end, decimal *s) {
    const char *c = *at + 1;
    bool negative = c < end && *c == '-';
    c += c < end && (*c == '-' || *c == '+');
    const char *start = c;
    int exponent = 0;
    for (; c < end && is_digit(*c); c++) exponent = exponent * 10 % 10000 + (*c - '0');
    s->exponent += negative ? -exponent : exponent;
    *at = c;
    return c > start && c - start <= 3; /* A longer exponent suggests a hexadecimal id, such as 12e45678. */
}

static double value_of(decimal *s) {
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    /* Both operands are exact, so the one rounding is the right one. */
    if (s->count <= 19 && s->whole <= (uint64_t)1 << 53 && abs(s->exponent) <= 22)
        return s->exponent < 0 ? (double)s->whole / powers[-s->exponent]
                               : (double)s->whole * powers[s->exponent];
    char *to = s->digits + s->count;
    *to++ = 'e';
    *to++ = s->exponent < 0 ? '-' : '+';
    for (int unit = 1000; unit; unit /= 10) *to++ = (char)('0' + abs(s->exponent) / unit % 10);
    *to = '\0';
    return strtod_l(s->digits, NULL, plain_locale());
}

static bool read_with(kl_text text, char mark, double *out) {
    const char *at = text.at, *end = at + text.size;
    decimal s;
    s.count = s.whole = 0;
    s.exponent = 0;
    bool typeset_minus = text.size > 3 && !memcmp(at, "\xe2\x88\x92", 3),
         negative = typeset_minus || *at == '-';
    at += typeset_minus ? 3 : *at == '-' || *at == '+';
    size_t leading = take_digits(&at, end, &s);
    if (leading >= 1 && leading <= 3 && s.digits[0] != '0') {
        for (size_t gap; (gap = grouping(at, end, mark));) {
            at += gap;
            if (take_digits(&at, end, &s) != 3) return false;
        }
    }
    if (at < end && *at == mark) {
        at++;
        size_t decimals = take_digits(&at, end, &s);
        if (!decimals && mark == ',') return false;
        s.exponent = -(int)decimals;
    }
    if (!s.count || (at < end && (*at | 0x20) == 'e' && !take_exponent(&at, end, &s)) || at != end)
        return false;
    *out = negative ? -value_of(&s) : value_of(&s);
    return true;
}

static bool means_missing(kl_text text) {
    static const char *const words[] = {"?",    "na", "n/a", "nan", "-nan", "null",    "none", "#n/a",
                                        "<na>", "-",  "--",  ".",   "\\n",  "missing", "n.a.", "nil"};
    if (text.size > 7 || is_digit(*text.at)) return false;
    for (size_t i = 0; i < KL_COUNT(words); i++)
        if (strlen(words[i]) == text.size && !strncasecmp_l(words[i], text.at, text.size, plain_locale()))
            return true;
    return false;
}

kl_reading kl_number_read_slowly(kl_text text, kl_mark mark, double *out) {
    if (text.size > LONGEST_NUMBER) return KL_NUMBER_TEXT;
    if (read_with(text, mark == KL_MARK_COMMA ? ',' : '.', out)) {
        if (mark == KL_MARK_POINT || mark == KL_MARK_COMMA) return KL_NUMBER;
        if (mark == KL_MARK_LIKELY && !memchr(text.at, ',', text.size)) return KL_NUMBER;
        double other;
        return read_with(text, ',', &other) && other != *out ? KL_NUMBER_AMBIGUOUS : KL_NUMBER;
    }
    if (mark != KL_MARK_POINT && mark != KL_MARK_COMMA && read_with(text, ',', out)) return KL_NUMBER;
    return means_missing(text) ? KL_NUMBER_MISSING : KL_NUMBER_TEXT;
}

bool kl_number_read_u64(kl_text text, uint64_t *out) {
    uint64_t value = 0;
    for (size_t i = 0; i < text.size; i++)
        if (!is_digit(text.at[i]) || __builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, text.at[i] - '0', &value))
            return false;
    *out = value;
    return text.size > 0;
}

kl_digits kl_number_spell(double value) {
    kl_digits out;
    locale_t before = uselocale(plain_locale());
    if (fabs(value) < 0x1p63 && value == floor(value)) {
        snprintf(out.text, sizeof out.text, "%.0f", value + 0.0);
    } else {
        for (int digits = 15; digits <= 17; digits++) {
            snprintf(out.text, sizeof out.text, "%.*g", digits, value);
            if (strtod(out.text, NULL) == value) break;
        }
    }
    uselocale(before);
    return out;
}
