#include "base/flags.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/argv.h"
#include "base/fs.h"
#include "kilter/path.h"

enum { LONGEST_WORD = 64, HELP_COLUMN = 30, HELP_WIDTH = 100 };

size_t kl_edit_distance(const char *a, const char *b) {
    size_t a_length = strnlen(a, LONGEST_WORD), b_length = strnlen(b, LONGEST_WORD), row[LONGEST_WORD + 1];
    for (size_t j = 0; j <= LONGEST_WORD; j++) row[j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b_length; j++) {
            size_t replace = diagonal + (a[i - 1] != b[j - 1]), gap = KL_MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = KL_MIN(replace, gap);
        }
    }
    return row[b_length];
}

/* Reads digits with an optional fraction, and nothing else that strtod would take. */
static bool read_decimal(const char **text, double *out) {
    size_t length = strspn(*text, "0123456789.");
    char digits[32], *end;
    if (!length || length >= sizeof digits) return false;
    snprintf(digits, sizeof digits, "%.*s", (int)length, *text);
    *out = strtod(digits, &end);
    *text += length;
    return !*end;
}

static bool parse_duration(const char *text, double *ms) {
    static const struct {
        const char *name;
        double ms;
    } units[] = {{"ns", 1e-6}, {"us", 1e-3}, {"\u00b5s", 1e-3}, {"\u03bcs", 1e-3},
                 {"ms", 1},    {"s", 1e3},   {"m", 60e3},       {"h", 3600e3}};
    *ms = 0;
    text += *text == '+';
    if (!strcmp(text, "0")) return true;
    do {
        double amount;
        if (!read_decimal(&text, &amount)) return false;
        size_t u = 0;
        while (u < KL_COUNT(units) && strncmp(text, units[u].name, strlen(units[u].name)) != 0) u++;
        if (u == KL_COUNT(units)) return false;
        text += strlen(units[u].name);
        *ms += amount * units[u].ms;
    } while (*text);
    return *ms < 1e15;
}

static bool parse_size(const char *text, double *bytes) {
    static const char prefixes[] = "KMGT";
    if (!read_decimal(&text, bytes)) return false;
    const char *prefix = *text ? strchr(prefixes, toupper((unsigned char)*text)) : NULL;
    if (prefix) {
        *bytes = ldexp(*bytes, 10 * (int)(prefix - prefixes + 1));
        text += 1 + (text[1] == 'i');
    }
    return (!*text || !strcasecmp(text, "B")) && *bytes < 1e18;
}

static kl_code set_choice(const kl_flag *flag, const char *text, int *field, kl_error *err) {
    const char *choice = flag->value;
    for (int i = 0; *choice; i++) {
        size_t length = strcspn(choice, "|");
        if (length == strlen(text) && !strncasecmp(choice, text, length)) {
            *field = i;
            return KL_OK;
        }
        choice += length + (choice[length] == '|');
    }
    return kl_fail(err, KL_EINVAL, 0, "--%s: '%s' is not one of %s", flag->name, text, flag->value);
}

kl_path kl_flag_variable(const char *prefix, const char *flag) {
    kl_path name = kl_path_of("%s%s", prefix, flag);
    for (char *c = name.text; *c; c++) *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return name;
}

static kl_code set_variable(const kl_flag *flag, const char *text, kl_error *err) {
    if (set_choice(flag, text, &(int){0}, err)) return err->code;
    return setenv(kl_flag_variable("KILTER_", flag->name).text, text, 1) ? kl_fail_memory(err) : KL_OK;
}

static kl_code set_number(const kl_flag *flag, const char *text, void *field, kl_error *err) {
    double number = 0, max = flag->max;
    uint64_t whole = 0;
    const char *wanted = NULL, *unit = "";
    char *end;
    errno = 0;
    if (flag->kind == KL_FLAG_REAL) {
        number = strtod(text, &end);
        if (*end || !isfinite(number)) wanted = "a number";
    } else if (flag->kind == KL_FLAG_DURATION) {
        if (parse_duration(text, &number))
            /* The inner rounding is needed because 2.007 * 1000 is slightly more than 2007. */
            whole = (uint64_t)ceil(round(number * 1e6) / 1e6);
        else
            wanted = "a duration such as 500ms, 30s or 2m";
        unit = "ms";
    } else if (flag->kind == KL_FLAG_INTEGER) {
        whole = (uint64_t)strtoll(text, &end, 0);
        number = (double)(int64_t)whole;
        if (*end || errno || isspace((unsigned char)*text)) wanted = "a whole number";
    } else if (flag->kind == KL_FLAG_SIZE) {
        if (parse_size(text, &number))
            whole = (uint64_t)number;
        else
            wanted = "a size such as 512M or 2G";
        unit = " bytes";
    } else {
        whole = strtoull(text, &end, 10);
        number = (double)whole;
        if (*end || errno || !isdigit((unsigned char)*text)) wanted = "a whole number, 0 or more";
        if (flag->kind == KL_FLAG_U32 && max == 0) max = UINT32_MAX;
    }
    if (wanted) return kl_fail(err, KL_EINVAL, 0, "--%s: '%s' is not %s", flag->name, text, wanted);
    if (number < flag->min)
        return kl_fail(err, KL_EINVAL, 0, "--%s must be at least %.15g%s, not %s", flag->name, flag->min,
                       unit, text);
    if (max != 0 && number > max)
        return kl_fail(err, KL_EINVAL, 0, "--%s must be at most %.15g%s, not %s", flag->name, max, unit,
                       text);
    if (flag->kind == KL_FLAG_REAL)
        *(double *)field = number;
    else if (flag->kind == KL_FLAG_U32)
        *(uint32_t *)field = (uint32_t)whole;
    else if (flag->kind == KL_FLAG_OPTIONAL)
        *(kl_optional_u64 *)field = (kl_optional_u64){whole, true};
    else
        *(uint64_t *)field = whole;
    return KL_OK;
}

static kl_code set_range(const kl_flag *flag, const char *text, char *field, kl_error *err) {
    kl_flag end = *flag;
    end.kind = KL_FLAG_U32;
    const char *colon = strchr(text, ':');
    uint32_t ends[2] = {0};
    char *least = strndup(text, strcspn(text, ":"));
    kl_code rc = least ? set_number(&end, least, &ends[0], err) : kl_fail_memory(err);
    free(least);
    if (colon && (rc || set_number(&end, colon + 1, &ends[1], err) || !ends[0] || ends[0] > ends[1]))
        return kl_fail(err, KL_EINVAL, 0, "--%s: '%s' is no range such as 2:8, with 1 <= MIN <= MAX <= %.15g",
                       flag->name, text, flag->max);
    if (!rc) memcpy(field, ends, sizeof ends);
    return rc;
}

static bool takes_path(const kl_flag *flag) {
    static const char *const words[] = {"DIR", "FILE", "DATA", "PREFIX"};
    for (size_t i = 0; i < KL_COUNT(words); i++)
        if (strstr(flag->value, words[i])) return true;
    return false;
}

/* Data and a job's folder may be in a bucket. */
static kl_code check_path(const kl_flag *flag, const char *text, kl_error *err) {
    bool is_job = !strcmp(flag->name, "out") && !strcmp(flag->value, "DIR");
    bool is_data = strstr(flag->value, "DATA") || strstr(flag->name, "-label");
    return (is_job || is_data ? kl_path_or_bucket_check : kl_path_check)(text, err);
}

kl_code kl_flag_set(const kl_flag_group *group, const kl_flag *flag, const char *text, kl_error *err) {
    void *field = flag->kind == KL_FLAG_VARIABLE ? NULL : (char *)group->target + flag->offset;
    if (flag->kind == KL_FLAG_SWITCH) {
        if (text) return kl_fail(err, KL_EINVAL, 0, "--%s takes no value", flag->name);
        *(bool *)field = true;
        return KL_OK;
    }
    if (!text || !*text)
        return kl_fail(err, KL_EINVAL, 0, "--%s needs a value: --%s %s", flag->name, flag->name, flag->value);
    if (flag->kind == KL_FLAG_NAMES && *(const char **)field)
        return kl_fail(err, KL_EINVAL, 0, "--%s is given twice; write one list: --%s %s,%s", flag->name,
                       flag->name, *(const char **)field, text);
    if (takes_path(flag) && check_path(flag, text, err)) return kl_wrap(err, "--%s", flag->name);
    switch (flag->kind) {
    case KL_FLAG_NAMES:
    case KL_FLAG_TEXT: *(const char **)field = text; return KL_OK;
    case KL_FLAG_TEXTS: return kl_strings_add(field, text) ? KL_OK : kl_fail_memory(err);
    case KL_FLAG_RANGE: return set_range(flag, text, field, err);
    case KL_FLAG_CHOICE: return set_choice(flag, text, field, err);
    case KL_FLAG_VARIABLE: return set_variable(flag, text, err);
    default: return set_number(flag, text, field, err);
    }
}

static kl_code echo(const kl_flag_group *group, const kl_flag *flag, const char *text, kl_error *err) {
    bool added =
        !group->echo || kl_argv_add(group->echo, "--%s%s%s", flag->name, text ? "=" : "", text ? text : "");
    return added ? KL_OK : kl_fail_memory(err);
}

/* In `train a.csv --test b-*.csv`, the shell's second match must not become training data. */
static kl_code check_one_value(const kl_flag *flag, const char *next, kl_error *err) {
    if (flag->kind != KL_FLAG_TEXTS || next[0] == '-') return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "--%s takes one value, but '%s' follows it; repeat the flag, or put a pattern in quotes",
                   flag->name, next);
}

/* Reads the flag at argv[*at], and leaves *at on the last argument that it used. */
static kl_code parse_flag(const kl_flag_group *groups, size_t group_count, int argc, char **argv, int *at,
                          bool after_operands, kl_error *err) {
    const char *argument = argv[*at], *equals = strchr(argument, '='), *closest = NULL;
    size_t dashes = argument[1] == '-' ? 2 : 1, least = 3;
    char name[LONGEST_WORD];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(argument + dashes, "="), argument + dashes);
    for (size_t g = 0; g < group_count; g++) {
        for (const kl_flag *flag = groups[g].flags; flag->name; flag++) {
            size_t distance = kl_edit_distance(name, flag->name);
            if (!distance && dashes == 2) {
                const char *text = equals ? equals + 1 : NULL;
                bool follows = *at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0;
                if (!text && flag->kind != KL_FLAG_SWITCH && follows) text = argv[++*at];
                if (after_operands && !equals && *at + 1 < argc && check_one_value(flag, argv[*at + 1], err))
                    return err->code;
                return kl_flag_set(&groups[g], flag, text, err) ? err->code
                                                                : echo(&groups[g], flag, text, err);
            }
            if (strlen(name) >= 3 && !strncmp(name, flag->name, strlen(name))) distance = KL_MIN(distance, 2);
            if (distance < least && distance < strlen(name)) least = distance, closest = flag->name;
        }
    }
    if (closest)
        return kl_fail(err, KL_EINVAL, 0, "unknown flag %.*s%s; did you mean --%s?", (int)dashes, "--", name,
                       closest);
    return kl_fail(err, KL_EINVAL, 0, "unknown flag %.*s%s; --help lists the flags", (int)dashes, "--", name);
}

kl_code kl_flags_parse(const kl_flag_group *groups, size_t group_count, int argc, char **argv,
                       kl_arguments *out, kl_error *err) {
    *out = (kl_arguments){0};
    bool flags_ended = false;
    for (int at = 0; at < argc && !out->help; at++) {
        const char *argument = argv[at];
        if (flags_ended || argument[0] != '-' || !argument[1]) {
            if (!kl_strings_add(&out->operands, argument)) return kl_fail_memory(err);
            out->before_dashes += !flags_ended;
        } else if (!strcmp(argument, "--")) {
            flags_ended = true;
        } else if (!strcmp(argument, "-h") || !strcmp(argument, "--help")) {
            out->help = true;
        } else if (parse_flag(groups, group_count, argc, argv, &at, out->operands.count, err)) {
            return err->code;
        }
    }
    return KL_OK;
}

static void describe_flag(const kl_flag *flag, kl_buf *out) {
    size_t start = out->size;
    kl_buf_printf(out, "  --%s %s", flag->name, flag->value ? flag->value : "");
    size_t column = out->size - start;
    for (const char *word = flag->help; *word;) {
        size_t length = strcspn(word, " ");
        if (column + length >= HELP_WIDTH || (word == flag->help && column >= HELP_COLUMN)) {
            kl_buf_printf(out, "\n");
            column = 0;
        }
        size_t gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
        kl_buf_printf(out, "%*s%.*s", (int)gap, "", (int)length, word);
        column += gap + length;
        word += length + (word[length] == ' ');
    }
    kl_buf_printf(out, "\n");
}

void kl_flags_describe(const kl_flag_group *groups, size_t group_count, kl_buf *out) {
    for (size_t g = 0; g < group_count; g++) {
        if (groups[g].title) kl_buf_printf(out, "\n%s:\n", groups[g].title);
        for (const kl_flag *flag = groups[g].flags; flag->name; flag++) describe_flag(flag, out);
    }
}
