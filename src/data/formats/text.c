#include "data/formats/text.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/printable.h"
#include "base/util.h"

/* Composing takes quadratic time in a run of accents, and no name or category is this long. */
enum { LONGEST_COMPOSED = 1024 };

static bool is_ascii(kl_text text) {
    for (size_t i = 0; i < text.size; i++)
        if (text.at[i] & 0x80) return false;
    return true;
}

/* Returns the length of the character at `at`, or at most 0 if it is not UTF-8. */
static ptrdiff_t decode(kl_text text, size_t at, int32_t *code_point) {
    return utf8proc_iterate((const uint8_t *)text.at + at, (ptrdiff_t)(text.size - at), code_point);
}

bool kl_text_is_utf8(kl_text text) {
    int32_t code_point;
    for (size_t at = 0; at < text.size;) {
        uint64_t words[2];
        if (text.size - at >= sizeof words) {
            memcpy(words, text.at + at, sizeof words);
            if (!((words[0] | words[1]) & 0x8080808080808080U)) {
                at += sizeof words;
                continue;
            }
        }
        ptrdiff_t length = text.at[at] & 0x80 ? decode(text, at, &code_point) : 1;
        if (length <= 0) return false;
        at += (size_t)length;
    }
    return true;
}

void kl_write_utf8(kl_buf *out, uint32_t code_point) {
    uint8_t bytes[4];
    if (code_point > 0x10ffff || (code_point >= 0xd800 && code_point < 0xe000)) code_point = 0xfffd;
    kl_write_bytes(out, bytes, (size_t)utf8proc_encode_char((int32_t)code_point, bytes));
}

/* The keys of stored models depend on these characters. */
static uint32_t character_for(uint8_t byte) {
    static const uint16_t high[32] = {0x20ac, 0x81,   0x201a, 0x192,  0x201e, 0x2026, 0x2020, 0x2021,
                                      0x2c6,  0x2030, 0x160,  0x2039, 0x152,  0x8d,   0x17d,  0x8f,
                                      0x90,   0x2018, 0x2019, 0x201c, 0x201d, 0x2022, 0x2013, 0x2014,
                                      0x2dc,  0x2122, 0x161,  0x203a, 0x153,  0x9d,   0x17e,  0x178};
    return byte >= 0x80 && byte < 0xa0 ? high[byte - 0x80] : byte;
}

static void transform(kl_buf *text, utf8proc_option_t options) {
    if (text->failed || !text->size || text->size > LONGEST_COMPOSED) return;
    uint8_t *result = NULL;
    ptrdiff_t size = utf8proc_map(text->data, (ptrdiff_t)text->size, &result, options | UTF8PROC_STABLE);
    text->size = 0;
    if (size < 0) text->failed = true;
    kl_write_bytes(text, result, (size_t)KL_MAX(size, 0));
    free(result);
}

kl_text kl_text_normalise(kl_text text, kl_buf *scratch) {
    bool ascii = is_ascii(text), utf8 = ascii || kl_text_is_utf8(text);
    scratch->size = 0;
    if (utf8 && !(text.size && memchr(text.at, '\0', text.size))) {
        kl_write_bytes(scratch, text.at, text.size);
    } else {
        for (size_t i = 0; i < text.size; i++) {
            uint8_t byte = (uint8_t)text.at[i];
            if (byte && utf8) kl_write_u8(scratch, byte);
            /* U+2400 is the visible symbol for NUL. */
            else
                kl_write_utf8(scratch, byte ? character_for(byte) : 0x2400);
        }
    }
    if (!ascii) transform(scratch, UTF8PROC_COMPOSE);
    kl_write_u8(scratch, '\0');
    return scratch->failed ? kl_text_of("") : (kl_text){(const char *)scratch->data, --scratch->size};
}

uint64_t kl_text_loose_hash(kl_text text) {
    kl_buf folded = {0};
    if (!is_ascii(text)) {
        kl_text_normalise(text, &folded);
        transform(&folded, UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);
        if (!folded.failed) text = (kl_text){(const char *)folded.data, folded.size};
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t c = (uint8_t)text.at[i];
        bool last = i + 1 == text.size, joins = c == '-' && i && !last && (uint8_t)text.at[i + 1] > '9';
        if (c == ' ' || c == '_' || joins || (c == '.' && last)) continue;
        hash = kl_mix(hash + KL_GOLDEN + (c >= 'A' && c <= 'Z' ? c + 32U : c));
    }
    kl_buf_free(&folded);
    return hash;
}

kl_excerpt kl_excerpt_of(kl_text text) {
    kl_excerpt out;
    size_t size = 0, at = 0;
    while (at < text.size && size + 8 <= sizeof out.text) {
        int32_t code_point;
        ptrdiff_t length = decode(text, at, &code_point);
        if (length <= 0 || code_point < ' ') {
            out.text[size++] = '?';
        } else {
            memcpy(out.text + size, text.at + at, (size_t)length);
            size += (size_t)length;
        }
        at += (size_t)KL_MAX(length, 1);
    }
    for (int dot = 0; at < text.size && dot < 3; dot++) out.text[size++] = '.';
    out.text[size] = '\0';
    kl_make_printable(out.text);
    return out;
}

bool kl_names_add(kl_names *names, kl_text name, size_t number) {
    return kl_id_map_add(&names->exact, kl_hash(name.at, name.size, 0), number) &&
           kl_id_map_add(&names->loose, kl_text_loose_hash(name), number);
}

int32_t kl_names_find_exact(const kl_names *names, kl_text name) {
    return kl_id_map_find(&names->exact, kl_hash(name.at, name.size, 0));
}

int32_t kl_names_find(const kl_names *names, kl_text name) {
    int32_t number = kl_names_find_exact(names, name);
    return number >= 0 ? number : kl_id_map_find(&names->loose, kl_text_loose_hash(name));
}

void kl_names_free(kl_names *names) {
    free(names->exact.slots);
    free(names->loose.slots);
    *names = (kl_names){0};
}
