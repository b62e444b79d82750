#include "data/formats/parquet_cells.h"

#include <math.h>

enum { DAY_SECONDS = 86400, JULIAN_DAY_OF_1970 = 2440588, LONGEST_DECIMAL = 32, LONGEST_TEXT = 128 };

void kl_parquet_pack_text(kl_cell_kind kind, kl_text text, kl_buf *out) {
    uint8_t *at = kl_buf_extend(out, kl_packed_text_bytes(text.size));
    if (at) kl_pack_text(kind, text, at);
}

static void pack_number(kl_parquet_physical physical, const void *value, kl_buf *out) {
    uint8_t *at = kl_buf_extend(out, KL_PACKED_BYTES);
    if (at) kl_parquet_pack_number(physical, value, at);
}

static void pack_span(const char *start, const char *end, kl_buf *out) {
    kl_parquet_pack_text(KL_CELL_TEXT, (kl_text){start, (size_t)(end - start)}, out);
}

/* Text is made from its end. This puts `mark`, unless it is 0, and at least `digits` digits before `at`. */
static char *put_before(char *at, char mark, uint64_t number, int digits) {
    for (; number || digits > 0; number /= 10, digits--) *--at = (char)('0' + number % 10);
    if (mark) *--at = mark;
    return at;
}

static int64_t floor_divide(int64_t number, int64_t by, int64_t *remainder) {
    bool below = number % by < 0;
    *remainder = number % by + (below ? by : 0);
    return number / by - below;
}

/* Years are counted from March here, so that a leap day is the last of its year, and the calendar repeats
 * every 400 years. */
static char *put_date(char *at, int64_t days_since_1970) {
    enum { DAYS_TO_1970 = 719468, CYCLE_DAYS = 146097, CENTURY_DAYS = 36524, FOUR_YEARS_DAYS = 1461 };
    int64_t day, year = 400 * floor_divide(days_since_1970 + DAYS_TO_1970, CYCLE_DAYS, &day);
    int64_t centuries = KL_MIN(day / CENTURY_DAYS, 3);
    day -= centuries * CENTURY_DAYS;
    year += 100 * centuries + 4 * floor_divide(day, FOUR_YEARS_DAYS, &day);
    int64_t years = KL_MIN(day / 365, 3);
    day -= 365 * years;
    int64_t month = (5 * day + 2) / 153; /* Five months from March or from August have 153 days. */
    year += years + (month >= 10);
    at = put_before(at, '-', (uint64_t)(day - (153 * month + 2) / 5 + 1), 2);
    at = put_before(at, '-', (uint64_t)((month + 2) % 12 + 1), 2);
    return put_before(at, year < 0 ? '-' : 0, (uint64_t)(year < 0 ? -year : year), 4);
}

/* `ticks` count from the start of the day `days`, and a second has 10^scale of them. */
static void pack_time(int64_t days, int64_t ticks, uint32_t scale, bool dated, kl_buf *out) {
    char text[LONGEST_TEXT], *end = text + sizeof text, *at = end;
    int64_t fraction, second;
    days += floor_divide(floor_divide(ticks,
                                      scale == 3   ? 1000
                                      : scale == 6 ? 1000000
                                                   : 1000000000,
                                      &fraction),
                         DAY_SECONDS, &second);
    for (; fraction && fraction % 10 == 0; fraction /= 10) scale--;
    if (fraction) at = put_before(at, '.', (uint64_t)fraction, (int)scale);
    at = put_before(at, ':', (uint64_t)second % 60, 2);
    at = put_before(at, ':', (uint64_t)second / 60 % 60, 2);
    at = put_before(at, dated ? ' ' : 0, (uint64_t)second / 3600, 2);
    pack_span(dated ? put_date(at, days) : at, end, out);
}

/* Spark counts microseconds in 64 bits, which wrap around to a negative day for its latest times. The same
 * arithmetic undoes that. */
static void pack_julian_time(int64_t day, int64_t nanoseconds, kl_buf *out) {
    uint64_t microseconds =
        (uint64_t)(day - JULIAN_DAY_OF_1970) * DAY_SECONDS * 1000000 + (uint64_t)(nanoseconds / 1000);
    if (day < 0)
        pack_time(0, (int64_t)microseconds, 6, true, out);
    else
        pack_time(day - JULIAN_DAY_OF_1970, nanoseconds, 9, true, out);
}

/* The value is in two's complement, with its highest byte first. It is divided by ten, digit after digit. */
static bool pack_decimal(kl_text value, uint32_t scale, kl_buf *out) {
    if (!value.size || value.size > LONGEST_DECIMAL) return false;
    bool negative = value.at[0] & 0x80;
    uint8_t bytes[LONGEST_DECIMAL];
    for (size_t i = value.size, carry = negative; i--; carry >>= 8)
        bytes[i] = (uint8_t)(carry += (uint8_t)(negative ? ~value.at[i] : value.at[i]));
    char text[LONGEST_TEXT], *end = text + sizeof text, *at = end;
    for (size_t first = 0, digits = 0; first < value.size || digits <= scale; digits++) {
        unsigned rest = 0;
        for (size_t i = first; i < value.size; i++, rest %= 10)
            bytes[i] = (uint8_t)((rest = rest << 8 | bytes[i]) / 10);
        while (first < value.size && !bytes[first]) first++;
        at = put_before(at, digits + 1 == scale ? '.' : 0, rest, 1);
    }
    pack_span(put_before(at, negative ? '-' : 0, 0, 0), end, out);
    return true;
}

static void pack_uuid(kl_text value, kl_buf *out) {
    char text[LONGEST_TEXT], *at = text;
    for (size_t i = 0; i < value.size; i++) {
        if (i >= 4 && i <= 10 && i % 2 == 0) *at++ = '-';
        for (int shift = 4; shift >= 0; shift -= 4)
            *at++ = "0123456789abcdef"[(uint8_t)value.at[i] >> shift & 15];
    }
    pack_span(text, at, out);
}

static double half_value(kl_text value) {
    uint16_t bits;
    memcpy(&bits, value.at, 2);
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                 : ldexp(fraction + (exponent ? 1024 : 0), KL_MAX(exponent, 1) - 25);
    return bits >> 15 ? -size : size;
}

static bool pack_integer(const kl_parquet_type *type, int64_t number, kl_buf *out) {
    char text[LONGEST_TEXT], *end = text + sizeof text;
    switch (type->logical) {
    case KL_PARQUET_DECIMAL:
        return pack_decimal((kl_text){(const char *)&(uint64_t){__builtin_bswap64((uint64_t)number)}, 8},
                            type->scale, out);
    case KL_PARQUET_DATE: pack_span(put_date(end, number), end, out); break;
    case KL_PARQUET_TIME:
    case KL_PARQUET_TIMESTAMP:
        pack_time(0, number, type->scale, type->logical == KL_PARQUET_TIMESTAMP, out);
        break;
    default:
        if (type->logical == KL_PARQUET_UNSIGNED && type->width == 4) number = (uint32_t)number;
        if (type->logical == KL_PARQUET_UNSIGNED && number < 0)
            pack_span(put_before(end, 0, (uint64_t)number, 1), end, out);
        else
            pack_number(KL_PARQUET_INT64, &number, out);
    }
    return true;
}

bool kl_parquet_pack(const kl_parquet_type *type, kl_text value, kl_buf *out) {
    int32_t narrow;
    int64_t wide;
    switch (type->physical) {
    case KL_PARQUET_BOOLEAN:
        kl_parquet_pack_text(KL_CELL_TEXT, kl_text_of(*value.at ? "true" : "false"), out);
        break;
    case KL_PARQUET_INT32: memcpy(&narrow, value.at, 4); return pack_integer(type, narrow, out);
    case KL_PARQUET_INT64: memcpy(&wide, value.at, 8); return pack_integer(type, wide, out);
    case KL_PARQUET_INT96: /* Spark's timestamps are the nanoseconds of a Julian day. */
        memcpy(&wide, value.at, 8);
        memcpy(&narrow, value.at + 8, 4);
        pack_julian_time(narrow, wide, out);
        break;
    case KL_PARQUET_FLOAT:
    case KL_PARQUET_DOUBLE: pack_number(type->physical, value.at, out); break;
    default:
        if (type->logical == KL_PARQUET_DECIMAL) return pack_decimal(value, type->scale, out);
        if (type->logical == KL_PARQUET_UUID)
            pack_uuid(value, out);
        else if (type->logical == KL_PARQUET_FLOAT16)
            pack_number(KL_PARQUET_DOUBLE, &(double){half_value(value)}, out);
        else
            kl_parquet_pack_text(KL_CELL_STRING, value, out);
    }
    return true;
}
