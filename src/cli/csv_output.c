#include "cli/csv_output.h"

#include "base/utf8.h"
#include "data/formats/parse_number.h"

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

/* Numbers, and ids such as -Xk_9 and @ann, must still match their source in a join. With none of a formula's
 * punctuation they can call nothing, so they stay as they are. */
static bool is_formula(kl_text text) {
    while (text.size && is_one_of(*text.at, " \t\r\n")) text.at++, text.size--;
    if (!text.size || !is_one_of(*text.at, "=+-@")) return false;
    if (*text.at == '=') return true;
    if (kl_number_read(text, KL_MARK_LIKELY, &(double){0}) != KL_NUMBER_TEXT) return false;
    for (size_t i = 1; i < text.size; i++)
        if (is_one_of(text.at[i], "=+*/^&%<>()[]{}|!$\"'\\:;,@")) return true;
    return false;
}

bool kl_csv_write_cell(kl_buf *out, kl_text text, kl_csv_style style) {
    bool formula = !style.verbatim && is_formula(text), quoted = false;
    /* Some spreadsheets also split a line at tabs or semicolons. */
    for (size_t i = 0; i < text.size; i++) quoted |= is_one_of(text.at[i], ",\"\r\n\t;");
    size_t start = out->size;
    if (quoted) kl_write_u8(out, '"');
    if (formula) kl_write_u8(out, '\'');
    for (size_t i = 0; i < text.size; i++) {
        if (text.at[i] == '"') kl_write_u8(out, '"');
        kl_write_u8(out, (uint8_t)(style.to_terminal && !text.at[i] ? '?' : text.at[i]));
    }
    if (quoted) kl_write_u8(out, '"');
    if (!style.to_terminal) return formula;
    kl_write_u8(out, '\0');
    if (out->failed) return formula;
    kl_make_printable((char *)out->data + start);
    out->size = start + strlen((char *)out->data + start);
    return formula;
}
