/* csv_sniff.h: a table's first rows, and what they show of how it is written. */
#ifndef KL_DATA_FORMATS_CSV_SNIFF_H
#define KL_DATA_FORMATS_CSV_SNIFF_H

#include "data/formats/format.h"

typedef struct {
    char separator; /* A space means any run of blanks. */
    uint32_t width;
} kl_dialect;

typedef struct {
    const kl_cell *cells;
    size_t count, filled; /* of cells, and of those that are not empty */
    size_t start, end;    /* in the text */
    uint64_t line, next_line;
} kl_csv_sample_row;

/* Zeroed is empty. */
typedef struct {
    kl_buf text;
    KL_LIST(kl_cell) cells;
    KL_LIST(kl_csv_sample_row) rows; /* that are not blank */
    char separator;
    size_t width; /* the most common number of cells */
    kl_mark mark;
} kl_csv_sample;

/* Splits what the source's stream starts with, by the separator and decimal mark that fit best. It skips
 * nothing. The caller frees the sample, also after a failure. */
kl_code kl_csv_sample_take(kl_source *source, kl_csv_sample *sample, kl_error *err);
void kl_csv_sample_free(kl_csv_sample *sample);

/* Whether a row is no record: a comment, a rule of dashes, or the fence around a table copied from Markdown.
 */
bool kl_is_comment_row(const kl_cell *cells, size_t count, kl_dialect dialect);

#endif
