/* index_build.h: the one pass over a data set that checks every record and settles its columns. */
#ifndef KL_DATA_DATASET_INDEX_BUILD_H
#define KL_DATA_DATASET_INDEX_BUILD_H

#include "data/dataset/parallel_parse.h"

/* Zeroed is empty. */
typedef struct {
    kl_columns columns;
    KL_LIST(uint64_t) file_records; /* The number of good records in each file. */
    uint64_t skipped;
    kl_buf how;     /* The first file's format, in words. */
    kl_buf remarks; /* Lines for the user about skipped titles, bad records and the like. */
} kl_index_build;

typedef struct {
    const kl_input *input;
    const kl_encoding *encoding;
    kl_findings *findings;
    uint64_t least_rows; /* The columns were inferred from at least so many rows. */
} kl_pass_setup;

/* Stands in for a pipeline over the whole input. `close` follows every `open`, also one that fails. */
typedef struct {
    kl_code (*open)(void *context, const kl_pass_setup *setup, kl_error *err);
    kl_code (*next)(void *context, kl_parsed_record *out, kl_error *err);
    void (*close)(void *context);
    void *context;
    uint64_t least_rows; /* That of the first pass. */
} kl_record_source;

/* Gets each good record, in order. A pass may start over, and `start` is called before each. */
typedef struct {
    kl_code (*start)(void *context, kl_error *err);
    kl_code (*add)(void *context, kl_text record, kl_error *err);
    void *context;
    const kl_record_source *source; /* With NULL, the records come straight from the files. */
} kl_record_sink;

/* `sink` may be NULL. The caller frees *out, also after a failure. */
kl_code kl_index_build_run(const kl_input *input, const kl_data_options *options, kl_purpose purpose,
                           const kl_record_sink *sink, kl_index_build *out, kl_error *err);
/* The same pass over test data, which is read by the columns of other data. It leaves out->columns empty. */
kl_code kl_index_build_scan(const kl_input *input, const kl_data_options *options, const kl_columns *columns,
                            kl_label_use labels, const kl_record_sink *sink, kl_index_build *out,
                            kl_error *err);
void kl_index_build_free(kl_index_build *index);
/* Appends one line: the files, their format and the number of records. */
void kl_index_build_describe_files(const kl_index_build *index, const kl_input *input, kl_buf *out);

#endif
