#include "base/printable.h"

#include <stdlib.h>

void kl_write_escaped(kl_buf *out, const char *text, const char *prefix) {
    while (*text) {
        kl_character c = kl_first_character(text);
        if (c.is_printable)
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
