#include "base/error.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/rlimits.h"
#include "base/utf8.h"

const char *kl_version(void) { return KILTER_VERSION; }

void kl_error_set(kl_error *err, kl_code code, int os_errno, const char *fmt, ...) {
    assert(code != KL_OK);
    char text[sizeof err->text]; /* An argument may be err->text itself. */
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    char room[128];
    const char *meaning = os_errno == ENOMEM ? "out of memory"
                          : os_errno         ? strerror_r(os_errno, room, sizeof room)
                                             : "";
    snprintf(err->text, sizeof err->text, "%s%s%s%s", text, *text && os_errno ? ": " : "", meaning,
             kl_rlimit_remedy(os_errno).text);
    err->code = os_errno == ENOMEM ? KL_ENOMEM : code;
    err->os_errno = os_errno;
}

void kl_error_prefix(kl_error *err, const char *fmt, ...) {
    char context[sizeof err->text], cause[sizeof err->text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(context, sizeof context, fmt, args);
    va_end(args);
    memcpy(cause, err->text, sizeof cause);
    snprintf(err->text, sizeof err->text, "%s: %s", context, cause);
}

void kl_logf(const kl_log *log, const char *fmt, ...) {
    if (!log || !log->write) return;
    char line[2048];
    va_list args;
    va_start(args, fmt);
    vsnprintf(line, sizeof line, fmt, args);
    va_end(args);
    kl_make_printable(line);
    log->write(log->context, line);
}
