#include "data/schema/parse_time.h"

#include <math.h>
#include <time.h>

#include "base/util.h"

enum { SHORTEST_TIME = 4, LONGEST_TIME = 64 };

typedef struct {
    int value, digits;
    char after; /* The character that follows it. */
} date_part;

/* The pieces of a text, in whatever order they came. */
typedef struct {
    const char *at, *end;
    date_part parts[3];
    int part_count;
    int named_month; /* It counts from 1, and is 0 if no month was named. */
    bool has_clock;
    int hour, minute, offset_minutes;
    double second;
} time_fields;

static char peek(const time_fields *f) { return f->at < f->end ? *f->at : '\0'; }
static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }

static bool take(time_fields *f, char c) {
    bool found = peek(f) == c;
    f->at += found;
    return found;
}

static date_part take_number(time_fields *f) {
    date_part part = {0};
    for (; is_digit(peek(f)) && part.digits < 9; part.digits++) part.value = part.value * 10 + *f->at++ - '0';
    part.after = peek(f);
    return part;
}

static bool take_clock(time_fields *f, int hour) {
    date_part minute = take_number(f), second = take(f, ':') ? take_number(f) : (date_part){.digits = 2};
    f->hour = hour, f->minute = minute.value, f->second = second.value;
    if (f->end - f->at > 1 && (*f->at == '.' || *f->at == ',') && is_digit(f->at[1])) {
        f->at++;
        date_part fraction = take_number(f);
        double unit = 1;
        while (fraction.digits--) unit *= 10;
        f->second += fraction.value / unit;
    }
    return f->has_clock = minute.digits == 2 && second.digits == 2;
}

static bool take_offset(time_fields *f) {
    int sign = *f->at++ == '-' ? -1 : 1;
    date_part first = take_number(f);
    int hours = first.digits == 4 ? first.value / 100 : first.value;
    int minutes = first.digits == 4 ? first.value % 100 : take(f, ':') ? take_number(f).value : 0;
    if (!first.digits || hours > 14 || minutes > 59) return false;
    f->offset_minutes = sign * (hours * 60 + minutes);
    return true;
}

static bool take_digits(time_fields *f) {
    date_part part = take_number(f);
    if (part.digits <= 2 && !f->has_clock && take(f, ':')) return take_clock(f, part.value);
    if (part.digits == 8 && !f->part_count) {
        f->parts[0] = (date_part){part.value / 10000, 4, '-'};
        f->parts[1] = (date_part){part.value / 100 % 100, 2, '-'};
        f->parts[2] = (date_part){part.value % 100, 2, part.after};
        f->part_count = 3;
        return true;
    }
    if (part.digits == 6 && f->part_count == 3 && !f->has_clock) {
        f->hour = part.value / 10000, f->minute = part.value / 100 % 100, f->second = part.value % 100;
        return f->has_clock = true;
    }
    if (f->part_count == 3 || part.digits > 4 || part.digits == 3) return false;
    f->parts[f->part_count++] = part;
    return true;
}

/* Returns the place, from 1, of the name that the word is or abbreviates, or else 0. */
static int find_name(const char *word, const char *const *names, size_t count) {
    for (size_t i = 0; strlen(word) >= 3 && i < count; i++)
        if (!strncmp(word, names[i], strlen(word))) return (int)i + 1;
    return 0;
}

static bool take_word(time_fields *f) {
    static const char *const months[] = {"january",   "february", "march",    "april",
                                         "may",       "june",     "july",     "august",
                                         "september", "october",  "november", "december"};
    static const char *const days[] = {"monday", "tuesday",  "wednesday", "thursday",
                                       "friday", "saturday", "sunday"};
    static const char *const fillers[] = {"t", "at", "st", "nd", "rd", "th"};
    static const struct {
        const char *name;
        int hours;
    } zones[] = {{"z", 0},    {"utc", 0},  {"gmt", 0},  {"bst", 1},  {"cet", 1},
                 {"cest", 2}, {"jst", 9},  {"est", -5}, {"edt", -4}, {"cst", -6},
                 {"cdt", -5}, {"mst", -7}, {"mdt", -6}, {"pst", -8}, {"pdt", -7}};
    char word[12] = {0};
    for (size_t n = 0; is_letter(peek(f)) && n + 1 < sizeof word; n++) word[n] = *f->at++ | 0x20;
    for (size_t i = 0; f->part_count && i < KL_COUNT(fillers); i++)
        if (!strcmp(word, fillers[i])) return true;
    for (size_t i = 0; f->has_clock && i < KL_COUNT(zones); i++) {
        if (strcmp(word, zones[i].name) != 0) continue;
        f->offset_minutes += 60 * zones[i].hours * !f->offset_minutes;
        return true;
    }
    if (f->has_clock && f->hour <= 12 && (!strcmp(word, "am") || !strcmp(word, "pm"))) {
        f->hour = f->hour % 12 + (*word == 'p' ? 12 : 0);
        return true;
    }
    if (find_name(word, days, KL_COUNT(days))) return true;
    return !f->named_month && (f->named_month = find_name(word, months, KL_COUNT(months)));
}

static bool take_fields(time_fields *f) {
    while (f->at < f->end) {
        char c = *f->at;
        bool dated = f->part_count + (f->named_month > 0) == 3;
        bool offset = f->has_clock && (c == '+' || (c == '-' && (dated || !f->part_count)));
        if (!(is_digit(c)    ? take_digits(f)
              : is_letter(c) ? take_word(f)
              : offset       ? take_offset(f)
                             : c && strchr(" ,-/.:_", c) && take(f, c)))
            return false;
    }
    return f->hour < 24 && f->minute < 60 && f->second < 61;
}

/* Gives NaN if there is no such day. */
static double days_since_1970(int year, int month, int day) {
    static const int starts[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
    bool leap = year % 4 == 0 && (year % 100 || year % 400 == 0);
    if (year < 1 || month < 1 || month > 12 || day < 1 ||
        day > starts[month] - starts[month - 1] + (leap && month == 2))
        return NAN;
    int past = year - 1, leap_days = past / 4 - past / 100 + past / 400 + (leap && month > 2);
    return 365 * past + leap_days + starts[month - 1] + day - 1 - 719162;
}

/* Two digits mean 1969 to 2068, as in POSIX. */
static int year_of(date_part part) {
    return part.digits == 4   ? part.value
           : part.digits == 1 ? 0
                              : part.value + (part.value < 69 ? 2000 : 1900);
}

/* Reads a date that ends in its year. */
static kl_reading read_by_order(const date_part *p, kl_date_order order, kl_time *out, double *days) {
    /* Short years would make dates of version numbers, such as 1.2.10, and of codes. */
    if (p[2].digits == 2 && p->after != '/' && p[0].digits + p[1].digits < 4) return KL_NUMBER_TEXT;
    double day_first = days_since_1970(year_of(p[2]), p[1].value, p[0].value),
           month_first = days_since_1970(year_of(p[2]), p[0].value, p[1].value);
    if (isnan(day_first) != isnan(month_first)) out->order = isnan(day_first) ? KL_MONTH_FIRST : KL_DAY_FIRST;
    if (p->after == '.' && !out->order) order = KL_DAY_FIRST;
    if (!order) order = out->order;
    *days = order == KL_MONTH_FIRST ? month_first : day_first;
    return isnan(*days)                        ? KL_NUMBER_TEXT
           : order || day_first == month_first ? KL_NUMBER
                                               : KL_NUMBER_AMBIGUOUS;
}

static kl_reading read_date(const time_fields *f, kl_date_order order, kl_time *out, double *days) {
    const date_part *p = f->parts;
    if (!f->part_count && !f->named_month) return f->has_clock ? KL_NUMBER : KL_NUMBER_TEXT;
    if (f->part_count + (f->named_month > 0) != 3) return KL_NUMBER_TEXT;
    if (f->named_month)
        *days = p->digits == 4 ? days_since_1970(p[0].value, f->named_month, p[1].value)
                               : days_since_1970(year_of(p[1]), f->named_month, p[0].value);
    else if (p[0].after != p[1].after || !strchr("-/.", p->after))
        return KL_NUMBER_TEXT;
    else if (p->digits == 4)
        *days = days_since_1970(p[0].value, p[1].value, p[2].value);
    else
        return read_by_order(p, order, out, days);
    return isnan(*days) ? KL_NUMBER_TEXT : KL_NUMBER;
}

kl_reading kl_time_read(kl_text text, kl_date_order order, kl_time *out) {
    *out = (kl_time){0};
    if (kl_text_is(text, "NaT") || kl_text_starts(text, "0000-00-00")) return KL_NUMBER_MISSING;
    time_fields f = {.at = text.at, .end = text.at + text.size};
    if (text.size < SHORTEST_TIME || text.size > LONGEST_TIME || !take_fields(&f)) return KL_NUMBER_TEXT;
    double days = 0;
    kl_reading reading = read_date(&f, order, out, &days);
    out->seconds = days * KL_DAY_SECONDS + (f.hour * 60 + f.minute - f.offset_minutes) * 60 + f.second;
    return reading;
}

bool kl_time_from_digits(double number, double *seconds) {
    if (!(number >= 19000101 && number < 21000101e6) || number != floor(number)) return false;
    int64_t digits = (int64_t)number * (number < 21000101 ? 1000000 : 1);
    int date = (int)(digits / 1000000), clock = (int)(digits % 1000000);
    int hour = clock / 10000, minute = clock / 100 % 100, second = clock % 100;
    *seconds = days_since_1970(date / 10000, date / 100 % 100, date % 100) * KL_DAY_SECONDS +
               (hour * 60 + minute) * 60 + second;
    return date >= 19000101 && !isnan(*seconds) && hour < 24 && minute < 60 && second < 60;
}

bool kl_time_from_serial(double number, double *seconds) {
    enum { SERIAL_1950 = 18264, SERIAL_1970 = 25569, SERIAL_2050 = 54789 };
    *seconds = floor((number - SERIAL_1970) * KL_DAY_SECONDS + 0.5);
    return number >= SERIAL_1950 && number < SERIAL_2050;
}

double kl_time_from_unix(double number) {
    double size = fabs(number);
    return number / (size < 1e11 ? 1 : size < 1e14 ? 1e3 : size < 1e17 ? 1e6 : 1e9);
}

kl_digits kl_time_spell(double seconds) {
    kl_digits out = {""};
    time_t whole = (time_t)floor(fmax(fmin(seconds, 1e12), -1e12));
    struct tm parts;
    if (!gmtime_r(&whole, &parts)) return out;
    if (whole % KL_DAY_SECONDS)
        strftime(out.text, sizeof out.text, "%F %T", &parts);
    else
        strftime(out.text, sizeof out.text, "%F", &parts);
    return out;
}
