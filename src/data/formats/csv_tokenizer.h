/* csv_tokenizer.h: splits text into rows and cells. A line ends with LF, CRLF or CR. A quote opens only at
 * the start of a cell, after any blanks, and inside it two quotes stand for one. */
#ifndef KL_DATA_FORMATS_CSV_TOKENIZER_H
#define KL_DATA_FORMATS_CSV_TOKENIZER_H

#include "data/formats/format.h"

static inline bool kl_ends_line(char c) { return c == '\n' || c == '\r'; }

/* Returns the length of the complete rows at the start of `text`, which is followed by more input. A
 * separator of 0 means that quotes have no special meaning. */
size_t kl_lines_whole(kl_text text, char separator);
/* Does the work of a text format's `cut`, with the same meaning of `separator`. */
kl_code kl_lines_cut(kl_source *source, char separator, kl_input_block *block, kl_error *err);
/* Moves the block past the line end at `at`, which may lie in its padding, and counts the line. */
void kl_lines_finish(kl_input_block *block, const char *at);
/* Skips any empty lines. Returns false if that reaches the end of the block. */
static inline bool kl_lines_start(kl_input_block *block) {
    size_t at = block->at;
    while (at < block->bytes.size && block->bytes.data[at] == '\n') at++;
    block->lines += at - block->at;
    block->at = at;
    return at < block->bytes.size;
}
/* Splits the block's next row into trimmed text cells, and sets row->line. It removes quotes by rewriting the
 * block in place. */
void kl_lines_split(kl_input_block *block, char separator, kl_row *row);

#endif
