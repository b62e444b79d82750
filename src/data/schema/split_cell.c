#include "data/schema/split_cell.h"

#include <utf8proc.h>

#include "base/util.h"

bool kl_list_is_bracketed(kl_text text) {
    /* The closing bracket and the closing brace each come two places after the opening one. */
    return text.size >= 2 && (*text.at == '[' || *text.at == '{') && text.at[text.size - 1] == *text.at + 2;
}

kl_item_reader kl_items_of(kl_text list, char separator) {
    if (!kl_list_is_bracketed(list)) return (kl_item_reader){.rest = list, .separator = separator};
    return (kl_item_reader){.rest = {list.at + 1, list.size - 2}, .separator = ',', .bracketed = true};
}

bool kl_next_item(kl_item_reader *reader, kl_text *item) {
    const char *at = reader->rest.at, *end = at + reader->rest.size;
    for (*item = (kl_text){0}; !item->size;) {
        while (at < end && (*at == ' ' || *at == reader->separator)) at++;
        if (at == end) return false;
        char closer = reader->bracketed && (*at == '"' || *at == '\'') ? *at++ : reader->separator;
        const char *start = at;
        while (at < end && *at != closer) at++;
        *item = (kl_text){start, (size_t)(at - start)};
        while (item->size && start[item->size - 1] == ' ') item->size--;
        at += at < end;
    }
    reader->rest = (kl_text){at, (size_t)(end - at)};
    return true;
}

typedef enum { GAP, PART_OF_WORD, WHOLE_WORD } character_role;

static character_role role_of(int32_t c) {
    if (c < 0x80) return (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z') ? PART_OF_WORD : GAP;
    utf8proc_category_t category = utf8proc_category(c);
    if (category == UTF8PROC_CATEGORY_SO) return WHOLE_WORD; /* Emoji are among these symbols. */
    if (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_NO) return GAP;
    bool thai = c >= 0xe00 && c < 0xf00, chinese_or_japanese = c >= 0x3040 && c < 0xa000;
    return thai || chinese_or_japanese ? WHOLE_WORD : PART_OF_WORD;
}

/* A letter is hashed decomposed, so that it does not matter whether the file's accents are composed. */
static uint64_t add_character(uint64_t hash, int32_t c) {
    if (c < 0x80) return kl_mix(hash + KL_GOLDEN + (uint32_t)(c | 32));
    int32_t parts[8];
    ptrdiff_t count =
        utf8proc_decompose_char(c, parts, KL_COUNT(parts), UTF8PROC_DECOMPOSE | UTF8PROC_CASEFOLD, &(int){0});
    for (ptrdiff_t i = 0; count <= (ptrdiff_t)KL_COUNT(parts) && i < count; i++)
        hash = kl_mix(hash + KL_GOLDEN + (uint32_t)parts[i]);
    return hash;
}

bool kl_next_word(kl_text *rest, uint64_t *hash) {
    bool begun = false;
    for (*hash = 0; rest->size;) {
        int32_t c = (uint8_t)*rest->at;
        ptrdiff_t length =
            c < 0x80 ? 1 : utf8proc_iterate((const uint8_t *)rest->at, (ptrdiff_t)rest->size, &c);
        character_role role = length > 0 ? role_of(c) : GAP;
        if (begun && role != PART_OF_WORD) break;
        rest->at += KL_MAX(length, 1);
        rest->size -= (size_t)KL_MAX(length, 1);
        if (role == GAP) continue;
        *hash = add_character(*hash, c);
        begun = true;
        if (role == WHOLE_WORD) break;
    }
    return begun;
}
