/* printable.h: keeps text from users, files and peers from acting on a terminal, by escaping the characters
 * that are not printable (base/utf8.h). */
#ifndef KL_BASE_PRINTABLE_H
#define KL_BASE_PRINTABLE_H

#include <jansson.h>

#include "base/bytes.h"
#include "base/utf8.h"

/* Appends the text, with `prefix` and four hexadecimal digits in place of each such character. */
void kl_write_escaped(kl_buf *out, const char *text, const char *prefix);
/* For programs: appends the value as one line of JSON, without a newline. Such characters are escaped, so the
 * value stays exact. `flags` are json_dumps's. A NULL value sets out->failed. */
void kl_write_printable_json(kl_buf *out, const json_t *value, size_t flags);

#endif
