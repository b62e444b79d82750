#include "data/formats/pickle_text.h"

/* The scratch must not move, as cells point into it. */
static bool has_room(const kl_row *row, size_t n) { return row->scratch.capacity - row->scratch.size >= n; }

static kl_text since(const kl_row *row, size_t start) {
    return (kl_text){(const char *)row->scratch.data + start, row->scratch.size - start};
}

static uint32_t read_hex(kl_reader *reader, int digits) {
    uint32_t value = 0;
    while (digits--) {
        uint8_t c = kl_read_u8(reader), letter = c | 0x20;
        if ((c < '0' || c > '9') && (letter < 'a' || letter > 'f')) reader->failed = true;
        value = value << 4 | ((c <= '9' ? c : letter + 9U) & 15);
    }
    return value;
}

bool kl_pickle_unquote(kl_text quoted, kl_row *row, kl_text *out) {
    if (quoted.size < 2 || quoted.at[0] != quoted.at[quoted.size - 1] || !has_room(row, quoted.size))
        return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader((kl_text){quoted.at + 1, quoted.size - 2});
    while (reader.left && !reader.failed) {
        uint8_t c = kl_read_u8(&reader);
        if (c == '\\') {
            c = kl_read_u8(&reader);
            c = c == 'x'   ? (uint8_t)read_hex(&reader, 2)
                : c == 'n' ? '\n'
                : c == 'r' ? '\r'
                : c == 't' ? '\t'
                           : c;
        }
        kl_write_u8(&row->scratch, c);
    }
    *out = since(row, start);
    return !reader.failed;
}

bool kl_pickle_unescape(kl_text escaped, kl_row *row, kl_text *out) {
    if (!has_room(row, 2 * escaped.size)) return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader(escaped);
    while (reader.left && !reader.failed) {
        uint32_t c = kl_read_u8(&reader);
        if (c == '\\' && reader.left && (*reader.at | 0x20) == 'u')
            c = read_hex(&reader, kl_read_u8(&reader) == 'u' ? 4 : 8);
        if (!reader.failed) kl_write_utf8(&row->scratch, c);
    }
    *out = since(row, start);
    return !reader.failed;
}

bool kl_pickle_narrow(kl_text utf8, kl_row *row, kl_text *out) {
    if (!has_room(row, utf8.size)) return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader(utf8);
    while (reader.left && !reader.failed) {
        uint8_t c = kl_read_u8(&reader);
        kl_write_u8(&row->scratch, c < 0x80 ? c : (uint8_t)(c << 6 | (kl_read_u8(&reader) & 0x3f)));
    }
    *out = since(row, start);
    return !reader.failed;
}
