/* parquet_column.h: turns the pages of one column into rows of packed cells (column_block.h). Different
 * columns may be read on different threads. */
#ifndef KL_DATA_FORMATS_PARQUET_COLUMN_H
#define KL_DATA_FORMATS_PARQUET_COLUMN_H

#include "data/formats/parquet_encodings.h"
#include "data/formats/parquet_pages.h"

/* Set `column`, and zero the rest. */
typedef struct {
    const kl_parquet_column *column;
    kl_buf cells; /* It holds `rows` whole rows that have not been taken yet. */
    size_t rows;

    kl_parquet_pages pages;
    uint64_t chunk_rows, chunk_values, page_values; /* They count what is left to read. */
    kl_parquet_runs definitions, repetitions;
    bool repetition_taken; /* The next value's level was read to find the end of a list. */
    kl_parquet_values values;
    kl_buf dictionary; /* It holds packed cells, which start at `entries`. The last of them is a null. */
    KL_LIST(uint32_t) entries;
    size_t longest_entry;
} kl_parquet_reader;

/* Moves to the column's chunk in a row group of `rows` rows. */
void kl_parquet_reader_start(kl_parquet_reader *reader, kl_parquet_file *file, const kl_parquet_chunk *chunk,
                             uint64_t rows);
/* Reads until it holds `rows` rows, or over `bytes`, or all of the chunk. */
kl_code kl_parquet_reader_fill(kl_parquet_reader *reader, size_t rows, size_t bytes, kl_error *err);
/* Moves the first `rows` that it holds to the end of `out`. */
void kl_parquet_reader_take(kl_parquet_reader *reader, size_t rows, kl_buf *out);
void kl_parquet_reader_free(kl_parquet_reader *reader);

#endif
