/* csv_sniff.h: samples a table's first rows, and detects its separator, width and decimal mark. */
#ifndef KL_DATA_FORMATS_CSV_SNIFF_H
#define KL_DATA_FORMATS_CSV_SNIFF_H

#include "data/formats/csv_tokenizer.h"

typedef struct {
    const kl_cell *cells;
    size_t count, filled; /* They count all cells, and those that are not empty. */
    size_t start, end;    /* These are offsets in the sample's text. */
    uint64_t line, next_line;
} kl_csv_sample_row;

/* Zeroed is empty. */
typedef struct {
    kl_buf text;
    KL_LIST(kl_cell) cells;
    KL_LIST(kl_csv_sample_row) rows; /* Blank rows are left out. */
    char separator;
    size_t width;  /* The most common number of cells in a row. */
    bool quoted;   /* A row of one line has a quoted cell. */
    bool declared; /* The first line names the separator. */
    kl_mark mark;
} kl_csv_sample;

/* Splits the start of the source's stream by the separator and decimal mark that fit best, without consuming
 * it. The caller frees the sample, also after a failure. */
kl_code kl_csv_sample_take(kl_source *source, kl_csv_sample *sample, kl_error *err);
void kl_csv_sample_free(kl_csv_sample *sample);

/* Says whether a row is a comment, a rule of dashes, or the fence around a table copied from Markdown. */
bool kl_is_comment_row(const kl_cell *cells, size_t count, kl_dialect dialect);

#endif
