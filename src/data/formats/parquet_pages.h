/* parquet_pages.h: fetches, checks and unpacks the pages of one column chunk. All of a Parquet file's bytes
 * come through kl_parquet_fetch, by ranges. */
#ifndef KL_DATA_FORMATS_PARQUET_PAGES_H
#define KL_DATA_FORMATS_PARQUET_PAGES_H

#include <stdatomic.h>

#include "base/file.h"
#include "data/formats/bucket_reader.h"
#include "data/formats/parquet_metadata.h"

/* Any thread may use it. */
typedef struct {
    kl_bucket_reader *bucket; /* It is borrowed, and NULL if the file is local. */
    kl_file *local;
    uint64_t size_bytes;
    _Atomic uint64_t unpacked_bytes; /* Its pages have unpacked to so much, by which a bomb is known. */
} kl_parquet_file;

/* The caller closes the file, also after a failure. */
kl_code kl_parquet_file_open(const char *path, kl_bucket_reader *bucket, kl_parquet_file *file,
                             kl_error *err);
void kl_parquet_file_close(kl_parquet_file *file);
/* Appends exactly `size` bytes to `out`. */
kl_code kl_parquet_fetch(kl_parquet_file *file, uint64_t offset, size_t size, kl_buf *out, kl_error *err);

/* Counts bytes that the file unpacks to, and fails once they are those of a bomb. */
kl_code kl_parquet_count_unpacked(kl_parquet_file *file, uint64_t bytes, kl_error *err);

/* Returns the name of a codec that is not read, or NULL. */
const char *kl_parquet_unknown_codec(uint64_t codec);

/* Zeroed is ready to start. */
typedef struct {
    kl_parquet_file *file;
    uint64_t codec, offset, end; /* The bytes from `offset` to `end` have not been fetched yet. */
    kl_buf fetched, unpacked;
    size_t used; /* The bytes of `fetched` that earlier pages had. */
} kl_parquet_pages;

/* The chunk must lie within the file. */
void kl_parquet_pages_start(kl_parquet_pages *pages, kl_parquet_file *file, const kl_parquet_chunk *chunk);
/* Borrows the next page's bytes, unpacked and padded, until the next call. The error names neither the file
 * nor the column. */
kl_code kl_parquet_pages_next(kl_parquet_pages *pages, kl_parquet_page *page, kl_text *bytes, kl_error *err);
void kl_parquet_pages_free(kl_parquet_pages *pages);

#define kl_parquet_fail_damaged(err, what) kl_fail(err, KL_EDATA, 0, "%s; copy or write the file again", what)

#endif
