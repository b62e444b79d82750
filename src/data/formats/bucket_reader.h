/* bucket_reader.h: reads one data file in a bucket, and hides the time that requests take. The file's two
 * ends are fetched as soon as it is opened, and the ranges that its reader has announced are fetched ahead of
 * need. All the bytes are of one version of the file. */
#ifndef KL_DATA_FORMATS_BUCKET_READER_H
#define KL_DATA_FORMATS_BUCKET_READER_H

#include "base/bytes.h"

typedef struct kl_bucket_reader kl_bucket_reader;

typedef struct {
    uint64_t offset, size_bytes;
    uint64_t turn; /* The ranges of one turn are read side by side, and the turns in order. */
} kl_planned_range;

/* It does not wait, so other errors come from later calls. With `for_records`, a small file is fetched whole.
 * `url` must outlive the reader. Returns NULL if out of memory. */
kl_bucket_reader *kl_bucket_reader_open(const char *url, bool for_records);
void kl_bucket_reader_close(kl_bucket_reader *reader); /* accepts NULL */

/* Waits until the file is open. It must succeed before the calls below. */
kl_code kl_bucket_reader_size(kl_bucket_reader *reader, uint64_t *size_bytes, kl_error *err);
/* Announces, once, ranges within the file that will each be read from start to end. It sorts them. */
kl_code kl_bucket_reader_plan(kl_bucket_reader *reader, kl_planned_range *ranges, size_t count,
                              kl_error *err);
/* Appends exactly that range. Any thread may call it. */
kl_code kl_bucket_reader_read(kl_bucket_reader *reader, uint64_t offset, size_t size, kl_buf *out,
                              kl_error *err);
/* Appends at most `most_bytes` that follow those of the last such call, and nothing only at the end. */
kl_code kl_bucket_reader_next(kl_bucket_reader *reader, size_t most_bytes, kl_buf *out, kl_error *err);

#endif
