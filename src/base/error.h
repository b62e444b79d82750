/* error.h: making errors and log lines. The layer that fails sets the error, those above add context. */
#ifndef KL_BASE_ERROR_H
#define KL_BASE_ERROR_H

#include <errno.h>

#include "kilter/error.h"

#define KL_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

void kl_error_set(kl_error *err, kl_code code, int os_errno, const char *fmt, ...) KL_PRINTF(4, 5);
void kl_error_prefix(kl_error *err, const char *fmt, ...) KL_PRINTF(2, 3);

/* Lets the compiler and the analyser see that a failure is never KL_OK. */
static inline kl_code kl_error_code(const kl_error *err) {
    if (err->code == KL_OK) __builtin_unreachable();
    return err->code;
}

/* Both give err->code. kl_fail(err, code, os_errno, fmt, ...) appends the meaning of a nonzero os_errno,
 * and names the limit that may have caused it. The code of an ENOMEM is always KL_ENOMEM.
 * kl_wrap(err, fmt, ...) prepends "context: ". */
#define kl_fail(err, ...) (kl_error_set(err, __VA_ARGS__), kl_error_code(err))
#define kl_wrap(err, ...) (kl_error_prefix(err, __VA_ARGS__), kl_error_code(err))
#define kl_fail_memory(err) kl_fail(err, KL_ENOMEM, ENOMEM, "%s", "")

/* The line is made printable, since it may hold users' text (base/printable.h). Accepts a NULL log. */
void kl_logf(const kl_log *log, const char *fmt, ...) KL_PRINTF(2, 3);

#endif
