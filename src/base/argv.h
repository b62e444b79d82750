/* argv.h: builds the words of a command line, or a list of environment variables.
 *
 * Each function copies its text, and returns false if memory runs out. The caller frees the list. */
#ifndef KL_BASE_ARGV_H
#define KL_BASE_ARGV_H

#include <stdarg.h>

#include "base/error.h"
#include "base/util.h"

/* Appends one word, whatever blanks it has. */
bool kl_argv_add(kl_strings *argv, const char *fmt, ...) KL_PRINTF(2, 3);
bool kl_argv_vadd(kl_strings *argv, const char *fmt, va_list args) KL_PRINTF(2, 0);
bool kl_argv_extend(kl_strings *argv, const kl_strings *words);

#endif
