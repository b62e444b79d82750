#include "base/printable.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct {
    int32_t code_point; /* -1 for a byte that is not UTF-8 */
    size_t size_bytes;
} character;

static character first_character(const char *text) {
    int32_t code_point;
    utf8proc_ssize_t size =
        utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), &code_point);
    return size > 0 ? (character){code_point, (size_t)size} : (character){-1, 1};
}

static bool is_printable(int32_t code_point) {
    bool is_control = code_point < ' ' || (code_point >= 0x7f && code_point <= 0x9f);
    bool changes_layout =
        (code_point >= 0x2028 && code_point <= 0x202e) || (code_point >= 0x2066 && code_point <= 0x2069);
    return !is_control && !changes_layout;
}

void kl_make_printable(char *text) {
    char *to = text;
    for (const char *from = text; *from;) {
        character c = first_character(from);
        if (is_printable(c.code_point)) {
            memmove(to, from, c.size_bytes);
            to += c.size_bytes;
        } else {
            *to++ = c.code_point == '\t' ? ' ' : '?';
        }
        from += c.size_bytes;
    }
    *to = '\0';
}

void kl_write_escaped(kl_buf *out, const char *text, const char *prefix) {
    while (*text) {
        character c = first_character(text);
        if (is_printable(c.code_point))
            kl_write_bytes(out, text, c.size_bytes);
        else
            kl_buf_printf(out, "%s%04X", prefix, c.code_point < 0 ? 0xfffdU : (unsigned)c.code_point);
        text += c.size_bytes;
    }
}

/* Jansson escapes only the C0 controls. The others can stand only in a string, where an escape is valid. */
void kl_write_printable_json(kl_buf *out, const json_t *value, size_t flags) {
    char *text = json_dumps(value, flags);
    if (text) kl_write_escaped(out, text, "\\u");
    out->failed |= !text;
    free(text);
}
