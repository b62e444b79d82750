/* csv_header.h: where in a table's first rows its names stand, and its records start. */
#ifndef KL_DATA_FORMATS_CSV_HEADER_H
#define KL_DATA_FORMATS_CSV_HEADER_H

#include "data/formats/csv_sniff.h"

typedef struct {
    size_t titles; /* rows above the header, or above the records if there is none */
    bool named;    /* the row after those is a header */
    size_t width;
    size_t unnamed; /* 1 if the header leaves out the first column, as R does for row names */
    size_t hash;    /* 1 if its first cell is only the # of a comment */
} kl_header;

/* The sample must have a row. */
kl_header kl_header_find(const kl_csv_sample *sample, const kl_read_settings *settings);

#endif
