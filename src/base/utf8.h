/* utf8.h: reads UTF-8 text by characters, and tells which of them are safe to show on a terminal.
 *
 * The characters that are not printable are the C0 and C1 controls, DEL, Unicode's line and paragraph
 * separators, its overrides of the writing direction, and every byte that is not part of valid UTF-8. */
#ifndef KL_BASE_UTF8_H
#define KL_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t code_point; /* It is -1 for a byte that is not UTF-8. */
    size_t size_bytes;
    bool is_printable;
} kl_character;

/* The text must not be empty. */
kl_character kl_first_character(const char *text);
/* Replaces a tab by a blank, and any other character that is not printable by '?'. The text never grows. */
void kl_make_printable(char *text);

#endif
