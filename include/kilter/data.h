/* data.h: Kilter's file readers: tables, libsvm, IDX, TFRecord and RecordIO, plain or compressed.
 *
 *     kl_data_open(&options, "cache", &data, &err);
 *     job.records = kl_data_records(data);
 *     ... for each task of kl_client_next:
 *         kl_data_batch(data, kl_client_job(client), &task, &batch, &err);
 *
 * Results depend on the records alone: not on paths, compression, separators or the machine. One thread at a
 * time per handle. Bad input is KL_EDATA, with the file and the line or offset. */
#ifndef KILTER_DATA_H
#define KILTER_DATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kilter/client.h"
#include "kilter/error.h"

typedef struct kl_data kl_data;
typedef struct kl_scan kl_scan;

/* All but the paths may be zero. A column is given by its name or its 0-based number. Nothing is kept. */
typedef struct {
    const char *const *paths; /* files, folders or glob patterns */
    size_t path_count;
    const char *label;       /* a column, by default the last; for IDX images, the label file */
    const char *ignore;      /* columns, with commas between them */
    const char *categorical; /* likewise: columns whose numbers are names */
    const char *format;      /* as --format has it, such as "csv"; by default found by content */
    const char *separator;   /* of a table: one character, or "tab" */
    const char *decimal;     /* "." or "," */
    const char *header;      /* "yes" or "no": whether a table's first row names its columns */
    uint64_t skip_bad;       /* up to this many bad records are skipped and reported */
    uint32_t threads;        /* that parse; 0: one for each core, up to 8 */
    kl_log log;
    const char *encoding; /* of text files, as iconv names it; by default UTF-8 */
    /* Files, folders or patterns that are left out of `paths`, unless nothing would be left. */
    const char *const *exclude;
    size_t exclude_count;
    /* Reads as the jobs of format 1 did, so that they resume. Only the first file then has a say in which
     * columns there are, and not the other files or key=value folders. */
    bool first_file_columns;
    const char *numeric, *time, *list, *text; /* columns of those kinds, as for `categorical` */
    const char *weight;                       /* the column of the records' weights */
    const char *positive;                     /* the label then has two classes, and this is the second */
    /* The "kilter.columns" of a model from `kilter train`. Its columns are read as they were there, and come
     * first. */
    const char *parent_columns;
    /* Finds ids, times, money, booleans, lists and text, and hashes categories with their column's name, as
     * `kilter train` does. `dense` then holds each number less its column's "origin", if it has one. */
    bool find_kinds;
} kl_data_options;

/* Borrowed from its handle until the next call on it. Record r has the sparse entries starts[r] up to
 * starts[r + 1]: one for each categorical cell (an empty cell is a category too), or libsvm's pairs,
 * or the distinct items of a list or words of a text. A time is a number of seconds since 1970. */
typedef struct {
    uint32_t count;         /* of records */
    uint32_t dense_width;   /* numbers in each */
    const float *dense;     /* [count, dense_width], as in the file; NaN where missing */
    const uint32_t *starts; /* [count + 1] */
    const uint64_t *keys;   /* a hash of column and category, or libsvm's index */
    const float *values;    /* 1 for a category */
    const uint32_t *fields; /* which of the categorical or sparse columns, from 0 */
    const double *labels;   /* [count]; NaN if the label is text, or absent */
    const int32_t *classes; /* [count]: the label's place among the classes; -1 if it has none */
    const float *weights;   /* [count]; NULL if no column holds weights */
} kl_batch;

/* Reads and checks every record, and keeps them, parsed, in `cache_folder`, which it makes. While the files
 * and options stay the same, any process opens that cache in milliseconds. With a NULL folder the cache is in
 * the folder of the job that $KILTER_OUT names, or else a temporary file. While that job runs, the same
 * options give the records that it began with, whatever has happened to the files, unless the process has had
 * its first task already. On success the caller owns *out. */
KL_API kl_code kl_data_open(const kl_data_options *options, const char *cache_folder, kl_data **out,
                            kl_error *err);
KL_API void kl_data_close(kl_data *data); /* accepts NULL */

KL_API uint64_t kl_data_records(const kl_data *data);
/* A hash of the records, for kl_client_add_setting. */
KL_API uint64_t kl_data_fingerprint(const kl_data *data);
/* Borrows the columns as understood, in JSON: names, kinds, means, deviations and the label's classes. */
KL_API const char *kl_data_columns(const kl_data *data);
/* The records of a task's step (from 1), stride and slot, in any order of calls. `job` is as kl_client_job
 * gives it. */
KL_API kl_code kl_data_batch(kl_data *data, const kl_job *job, const kl_task *task, kl_batch *out,
                             kl_error *err);

/* Streams files in input order, with no cache, and reads them as the data that `columns` (from
 * kl_data_columns) came from: by name, in any order or letter case. The label may be absent. The path "-" is
 * standard input. On success the caller owns *out. */
KL_API kl_code kl_scan_open(const kl_data_options *options, const char *columns, kl_scan **out,
                            kl_error *err);
/* The next records, at most `limit`; out->count is 0 only at the end. */
KL_API kl_code kl_scan_next(kl_scan *scan, uint32_t limit, kl_batch *out, kl_error *err);
KL_API void kl_scan_close(kl_scan *scan); /* accepts NULL */

#endif
