/* csv_tokenizer.h: splits text into rows and cells. A line ends with LF, CRLF or CR. A quote opens only at
 * the start of a cell, after any blanks, and inside it two quotes stand for one. A line that does not fit the
 * table in that way may have Spark's \" for a quote or, in a TSV file, a quote that is only text. */
#ifndef KL_DATA_FORMATS_CSV_TOKENIZER_H
#define KL_DATA_FORMATS_CSV_TOKENIZER_H

#include "data/formats/format.h"

static inline bool kl_ends_line(char c) { return c == '\n' || c == '\r'; }

static inline const char *kl_line_end(const char *at, const char *end) {
    while (at < end && !kl_ends_line(*at)) at++;
    return at;
}

enum { KL_HIVE_SEPARATOR = 1 }; /* Ctrl-A */

/* Zeroed, it stands for plain lines, in which quotes have no special meaning. */
typedef struct {
    char separator; /* A space means any run of blanks. */
    uint32_t width; /* It is 0 until it is known. */
    bool quoted;    /* The file's writer has been seen to quote cells. */
    bool format_1;  /* All quotes are read as RFC 4180 has it, whatever becomes of the rows. */
} kl_dialect;

/* Returns the length of the complete rows at the start of `text`, which is followed by more input. */
size_t kl_lines_whole(kl_text text, kl_dialect dialect);
/* Does the work of a text format's `cut`. */
kl_code kl_lines_cut(kl_source *source, kl_dialect dialect, kl_input_block *block, kl_error *err);
/* It is the whole `cut` of a format that has one record on each line. */
kl_code kl_lines_cut_plain(kl_source *source, kl_input_block *block, kl_error *err);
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
/* Borrows the block's next line that is not blank, and sets row->line. Returns false if there is none. */
bool kl_lines_take(kl_input_block *block, kl_row *row, kl_text *line);
/* Splits the block's next row into trimmed text cells, and sets row->line. It removes quotes by rewriting the
 * block in place. */
void kl_lines_split(kl_input_block *block, kl_dialect dialect, kl_row *row);

#endif
