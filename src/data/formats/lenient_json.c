#include "data/formats/lenient_json.h"

#include <ctype.h>

#include "data/formats/parse_number.h"

static kl_text respell(kl_text line, kl_buf *out) {
    out->size = 0;
    for (const char *at = line.at, *end = at + line.size, *stop; at < end; at = stop) {
        stop = at + 1;
        if (*at == '"') {
            while (stop < end && *stop != '"') stop += 1 + (*stop == '\\');
            stop = stop < end ? stop + 1 : end;
        } else if (isalnum((uint8_t)*at) || *at == '-') {
            while (stop < end && (isalnum((uint8_t)*stop) || *stop == '.' || *stop == '+' || *stop == '-'))
                stop++;
        }
        kl_text word = {at, (size_t)(stop - at)}, digits = {at + (*at == '-'), word.size - (*at == '-')};
        size_t count = 0;
        while (count < digits.size && isdigit((uint8_t)digits.at[count])) count++;
        uint64_t number;
        bool huge =
            count && count == digits.size && (!kl_number_read_u64(digits, &number) || number > INT64_MAX);
        if (kl_text_is(digits, "NaN") || kl_text_is(digits, "Infinity")) word = kl_text_of("null");
        kl_write_bytes(out, "\"", huge);
        kl_write_bytes(out, word.at, word.size);
        kl_write_bytes(out, "\"", huge);
    }
    return out->failed ? line : (kl_text){(const char *)out->data, out->size};
}

json_t *kl_json_load_leniently(kl_text text, kl_buf *scratch, json_error_t *error) {
    const size_t flags = JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
    json_t *json = json_loadb(text.at, text.size, flags, error);
    if (json) return json;
    text = respell(text, scratch);
    return json_loadb(text.at, text.size, flags, error);
}
