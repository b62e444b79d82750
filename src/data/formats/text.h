/* text.h: slices of users' text, their Unicode normalisation, and the loose matching of names. */
#ifndef KL_DATA_FORMATS_TEXT_H
#define KL_DATA_FORMATS_TEXT_H

#include <string.h>

#include "base/bytes.h"
#include "data/formats/id_map.h"

/* Borrowed bytes, with no NUL after them. */
typedef struct {
    const char *at;
    size_t size;
} kl_text;

static inline kl_text kl_text_of(const char *string) { return (kl_text){string, strlen(string)}; }

static inline bool kl_text_starts(kl_text text, const char *prefix) {
    return text.size >= strlen(prefix) && !memcmp(text.at, prefix, strlen(prefix));
}

static inline bool kl_text_is(kl_text text, const char *string) {
    return text.size == strlen(string) && kl_text_starts(text, string);
}

/* Splits a text at the first `mark`. If there is none, it returns false, with all of the text in *before. */
static inline bool kl_text_split(kl_text text, char mark, kl_text *before, kl_text *after) {
    size_t at = 0;
    while (at < text.size && text.at[at] != mark) at++;
    bool found = at < text.size;
    *before = (kl_text){text.at, at};
    *after = (kl_text){text.at + at + found, text.size - at - found};
    return found;
}

#define KL_BYTE_ORDER_MARK "\xef\xbb\xbf"
/* A message about a text file, which takes an excerpt. */
#define KL_NOT_UTF8 "'%s' is not UTF-8; name the file's encoding, as in --encoding windows-1252"

bool kl_text_is_utf8(kl_text text);
void kl_write_utf8(kl_buf *out, uint32_t code_point);
/* Returns the text as composed UTF-8 (NFC) with no NUL inside. Bytes that are not text, which only a binary
 * format can hold, are spelt with one character each. The result is NUL-terminated and lies in `scratch`,
 * whose `failed` reports a lack of memory. */
kl_text kl_text_normalise(kl_text text, kl_buf *scratch);
/* The hash is equal for texts that differ only in letter case, full-width letters, spaces, underscores,
 * hyphens between words, or a final period. */
uint64_t kl_text_loose_hash(kl_text text);

typedef struct {
    char text[64];
} kl_excerpt;

/* Returns the start of a text, made safe to print. */
kl_excerpt kl_excerpt_of(kl_text text);

/* Finds names by their exact spelling, or else loosely. Zeroed is empty. */
typedef struct {
    kl_id_map exact, loose;
} kl_names;

bool kl_names_add(kl_names *names, kl_text name, size_t number);  /* false if out of memory */
int32_t kl_names_find_exact(const kl_names *names, kl_text name); /* -1 if absent */
int32_t kl_names_find(const kl_names *names, kl_text name);
void kl_names_free(kl_names *names);

#endif
