#include "base/argv.h"

#include <stdio.h>
#include <stdlib.h>

bool kl_argv_vadd(kl_strings *argv, const char *fmt, va_list args) {
    char *text;
    if (vasprintf(&text, fmt, args) < 0) return false;
    bool added = kl_strings_add(argv, text);
    free(text);
    return added;
}

bool kl_argv_add(kl_strings *argv, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    bool added = kl_argv_vadd(argv, fmt, args);
    va_end(args);
    return added;
}

bool kl_argv_extend(kl_strings *argv, const kl_strings *words) {
    for (size_t i = 0; i < words->count; i++)
        if (!kl_strings_add(argv, words->at[i])) return false;
    return true;
}
