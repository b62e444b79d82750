#include "base/utf8.h"

#include <string.h>
#include <utf8proc.h>

static bool is_printable(int32_t code_point) {
    bool is_control = code_point < ' ' || (code_point >= 0x7f && code_point <= 0x9f);
    bool changes_layout =
        (code_point >= 0x2028 && code_point <= 0x202e) || (code_point >= 0x2066 && code_point <= 0x2069);
    return !is_control && !changes_layout;
}

kl_character kl_first_character(const char *text) {
    int32_t code_point;
    utf8proc_ssize_t size =
        utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), &code_point);
    if (size <= 0) return (kl_character){.code_point = -1, .size_bytes = 1};
    return (kl_character){code_point, (size_t)size, is_printable(code_point)};
}

void kl_make_printable(char *text) {
    char *to = text;
    for (const char *from = text; *from;) {
        kl_character c = kl_first_character(from);
        if (c.is_printable) {
            memmove(to, from, c.size_bytes);
            to += c.size_bytes;
        } else {
            *to++ = c.code_point == '\t' ? ' ' : '?';
        }
        from += c.size_bytes;
    }
    *to = '\0';
}
