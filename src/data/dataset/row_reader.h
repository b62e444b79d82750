/* row_reader.h: the good rows of a data set whose columns are known, as cells: to show or to rewrite them. */
#ifndef KL_DATA_DATASET_ROW_READER_H
#define KL_DATA_DATASET_ROW_READER_H

#include "data/formats/input.h"
#include "data/schema/encode_row.h"

typedef struct {
    const kl_cell *cells;
    size_t count;
} kl_run;

typedef struct {
    kl_row_pass rows;
    kl_encoding encoding;
    kl_encoder encoder;
    kl_skips skips;
    kl_buf record;
    kl_buf remarks; /* The remarks of the files opened so far. */
    kl_run *runs;   /* For each column, its cells in the current row. */
} kl_row_reader;

/* Borrows the input and the columns. The caller closes *out, which must not move, also after a failure. */
kl_code kl_row_reader_open(const kl_input *input, const kl_columns *columns, uint64_t skip_bad,
                           kl_row_reader *out, kl_error *err);
/* Sets *got to whether there was another row. */
kl_code kl_row_reader_next(kl_row_reader *reader, bool *got, kl_error *err);
void kl_row_reader_close(kl_row_reader *reader);
/* Returns the current row as an object of numbers, strings, nulls and arrays, or NULL if out of memory. */
json_t *kl_row_reader_json(kl_row_reader *reader);
/* Appends the current row as a pickled dict that reads back as the same record. */
void kl_row_reader_pickle(kl_row_reader *reader, kl_buf *out);

#endif
