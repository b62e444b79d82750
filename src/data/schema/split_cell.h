/* split_cell.h: cuts a cell into the items of a list, or into words. */
#ifndef KL_DATA_SCHEMA_SPLIT_CELL_H
#define KL_DATA_SCHEMA_SPLIT_CELL_H

#include "data/formats/text.h"

enum { KL_MAX_CELL_ITEMS = 100000 }; /* The most words or list items in a cell. */

#define KL_LIST_SEPARATORS "|;,"

/* Says whether the text is in brackets or braces, as JSON, Python and PostgreSQL write a list. */
bool kl_list_is_bracketed(kl_text text);

typedef struct {
    kl_text rest;
    char separator;
    bool bracketed;
} kl_item_reader;

/* A list in brackets has commas between its items, whatever `separator` is. */
kl_item_reader kl_items_of(kl_text list, char separator);
/* Borrows the next item that is not empty, without its quotes. Returns false at the end. */
bool kl_next_item(kl_item_reader *reader, kl_text *item);

/* Takes the next word from *rest, and gives a hash of it that ignores letter case. A word is a run of
 * letters, accents and digits, or one character of a script that has no spaces. Returns false at the end. */
bool kl_next_word(kl_text *rest, uint64_t *hash);

#endif
