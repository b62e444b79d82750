/* printable.h: keeps text from users, files and peers from acting on a terminal.
 *
 * The characters that are not printable are the C0 and C1 controls, DEL, Unicode's line and paragraph
 * separators, its overrides of the writing direction, and every byte that is not part of valid UTF-8. */
#ifndef KL_BASE_PRINTABLE_H
#define KL_BASE_PRINTABLE_H

#include <jansson.h>

#include "base/bytes.h"

/* For people: replaces a tab by a blank, and any other such character by '?'. The text never grows. */
void kl_make_printable(char *text);
/* Appends the text, with `prefix` and four hexadecimal digits in place of each such character. */
void kl_write_escaped(kl_buf *out, const char *text, const char *prefix);
/* For programs: appends the value as one line of JSON, without a newline. Such characters are escaped, so the
 * value stays exact. `flags` are json_dumps's. A NULL value sets out->failed. */
void kl_write_printable_json(kl_buf *out, const json_t *value, size_t flags);

#endif
