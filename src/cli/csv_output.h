/* csv_output.h: writes users' text as the cell of a CSV file, so that it stays text. */
#ifndef KL_CLI_CSV_OUTPUT_H
#define KL_CLI_CSV_OUTPUT_H

#include "data/formats/text.h"

typedef struct {
    bool to_terminal; /* Characters that would act on a terminal are replaced. */
    bool verbatim;    /* What a spreadsheet would run as a formula gets no apostrophe before it. */
} kl_csv_style;

/* Appends the cell, quoted if need be. Returns whether it was given an apostrophe. */
bool kl_csv_write_cell(kl_buf *out, kl_text text, kl_csv_style style);

#endif
