/* csv_header.h: decides, from a table's first rows, whether it has a header and where its records start. */
#ifndef KL_DATA_FORMATS_CSV_HEADER_H
#define KL_DATA_FORMATS_CSV_HEADER_H

#include "data/formats/csv_sniff.h"

typedef struct {
    size_t titles; /* The number of rows above the header or, with no header, above the records. */
    bool named;    /* The row after the titles is a header. */
    size_t width;
    size_t unnamed; /* It is 1 if the header omits the first column, as R does for row names. */
    size_t hash;    /* It is 1 if the header's first cell is only the # of a comment. */
    bool doubtful;  /* The first row could as well be a header as a record. */
} kl_header;

/* The sample must have a row. */
kl_header kl_header_find(const kl_csv_sample *sample, const kl_read_settings *settings);

#endif
