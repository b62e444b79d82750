/* flags.h: command lines, from tables that also give the help. `--name value` and `--name=value` are equal,
 * and flags may stand between the other arguments. */
#ifndef KL_BASE_FLAGS_H
#define KL_BASE_FLAGS_H

#include <stdint.h>

#include "base/fs.h"

/* A number for which every value, 0 included, differs from leaving the flag out. */
typedef struct {
    uint64_t value;
    bool given;
} kl_optional_u64;

/* Each kind's comment begins with the type of its field. */
typedef enum {
    KL_FLAG_SWITCH,   /* bool */
    KL_FLAG_TEXT,     /* const char *, borrowed from argv; never empty */
    KL_FLAG_NAMES,    /* const char *, which starts as NULL: "a,b". A second such list is refused */
    KL_FLAG_TEXTS,    /* kl_strings, which the caller frees; the flag may be repeated */
    KL_FLAG_CHOICE,   /* int: the position among the choices, which `value` lists as "a|b|c" */
    KL_FLAG_VARIABLE, /* no field (offset SIZE_MAX): a choice that sets $KILTER_NAME, for children too */
    KL_FLAG_U32,      /* uint32_t */
    KL_FLAG_RANGE,    /* two uint32_t in a row, from "MIN:MAX"; after a lone number the second is 0 */
    KL_FLAG_U64,      /* uint64_t */
    KL_FLAG_OPTIONAL, /* kl_optional_u64 */
    KL_FLAG_INTEGER,  /* int64_t, which may be written as in Go: "-1", "0x10", "010" */
    KL_FLAG_REAL,     /* double, finite */
    KL_FLAG_DURATION, /* uint64_t milliseconds, from "250ms", "1.5s" or "2h45m" */
    KL_FLAG_SIZE,     /* uint64_t bytes, from "512M" or "2GiB" (powers of 1024) */
} kl_flag_kind;

typedef struct {
    const char *name; /* It has no dashes. NULL ends a table. */
    kl_flag_kind kind;
    /* The offset of the field in the group's target. The field keeps its value if the flag is absent. */
    size_t offset;
    const char
        /* How the help shows the value, such as "N". Values shown as DIR, FILE, DATA or PREFIX are checked as
         * paths. */
        *value;
    const char *help;
    double min, max; /* The bounds of a number. A max of 0 is no limit. */
} kl_flag;

typedef struct {
    const char *title;
    const kl_flag *flags;
    void *target;
    kl_strings
        /* Unless it is NULL, it gets each flag that is given, as "--name=value". This is how a command passes
         * its flags on to another process. */
        *echo;
} kl_flag_group;

typedef struct {
    kl_strings operands;
    size_t before_dashes; /* How many operands stood before "--". */
    bool help;            /* The help was asked for, and the rest was not read. */
} kl_arguments;

/* Reads argv, which starts at the first flag. The caller frees out->operands, also after a failure. */
kl_code kl_flags_parse(const kl_flag_group *groups, size_t group_count, int argc, char **argv,
                       kl_arguments *out, kl_error *err);
/* Gives one flag its value, which is NULL if there was none. */
kl_code kl_flag_set(const kl_flag_group *group, const kl_flag *flag, const char *text, kl_error *err);
void kl_flags_describe(const kl_flag_group *groups, size_t group_count, kl_buf *out);
/* Returns the name of a flag's variable: the prefix, and then the flag in capitals with '_' for '-'. */
kl_path kl_flag_variable(const char *prefix, const char *flag);

/* Returns the number of edits between two words, to suggest what a misspelt one meant. */
size_t kl_edit_distance(const char *a, const char *b);

#endif
