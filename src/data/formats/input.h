/* input.h: the files of one data set with their checked options, and a sequential pass over their blocks. */
#ifndef KL_DATA_FORMATS_INPUT_H
#define KL_DATA_FORMATS_INPUT_H

#include "data/formats/added_columns.h"
#include "data/formats/bucket_reader.h"
#include "data/formats/copy_permissions.h"
#include "data/formats/file_reader.h"
#include "kilter/data.h"

enum { KL_MAX_PARSE_THREADS = 64 };

typedef struct {
    kl_strings files;
    kl_strings label_files; /* There are none, or one for each file of IDX images. */
    kl_strings excluded;    /* The files that options->exclude took out. */
    kl_read_settings settings;
    const char *parent_columns; /* As the options have them. */
    uint32_t threads;
    /* Unless `end_file` is 0, a pass reads only those files, and borrows `all_names` (kl_input_list_names).
     */
    size_t first_file, end_file;
    const kl_strings *all_names;
} kl_input;

/* Checks the options and lists the files; `avoid` is as for kl_files_expand. *out borrows the strings of the
 * options. The caller frees *out, also after a failure. */
kl_code kl_input_resolve(const kl_data_options *options, const char *avoid, kl_input *out, kl_error *err);
/* Completes an input whose files are known already, without looking at them. */
kl_code kl_input_configure(const kl_data_options *options, kl_input *input, kl_error *err);
/* Mixes into *stamp what changes when one of the files does, as kl_files_stamp. */
kl_code kl_input_stamp(const kl_input *input, uint64_t *stamp, uint64_t *changed_us, kl_error *err);
/* KL_EDATA unless the files' stamp, from the same `seed`, is still `stamp`. */
kl_code kl_input_check_unchanged(const kl_input *input, uint64_t seed, uint64_t stamp, kl_error *err);
/* As kl_permissions_narrow, for all its files. */
void kl_input_narrow(const kl_input *input, const char *destination, kl_permissions *permissions);
void kl_input_free(kl_input *input);
/* Fails with the error that the files hold no records. */
kl_code kl_input_fail_empty(const kl_input *input, kl_error *err);

/* Lists the columns of all the files that name theirs, in the order in which they first appear, if there are
 * several files. The caller frees them, also after a failure. */
kl_code kl_input_list_names(const kl_input *input, kl_read_settings settings, kl_strings *all, kl_error *err);

enum { KL_FILES_AHEAD = 16 };

/* The next files are opened early if they are in a bucket. Zeroed is empty. */
typedef struct {
    kl_bucket_reader *readers[KL_FILES_AHEAD];
    size_t end; /* The files before this one have been opened. */
} kl_files_ahead;

/* One pass over the input. Set the first four fields, and zero the rest. */
typedef struct {
    const kl_input *input;
    kl_read_settings settings;
    /* It is called for each source that is not empty, and may change `settings` for later files. */
    kl_code (*opened)(void *context, kl_source *source, kl_error *err);
    void *context;
    kl_strings all_names; /* It is empty if the input lends them. */
    kl_shared_folders shared;
    size_t files_opened;
    kl_files_ahead ahead;
    kl_source *source;
} kl_pass;

static inline size_t kl_input_end(const kl_input *input) {
    return input->end_file ? input->end_file : input->files.count;
}

static inline bool kl_pass_over(const kl_pass *pass) {
    return !pass->source && pass->input->first_file + pass->files_opened == kl_input_end(pass->input);
}
/* Cuts the next block; the pass must not be over. Whoever receives a source's `last` block must close that
 * source. After a failure the block has no source. */
kl_code kl_pass_cut(kl_pass *pass, kl_input_block *block, kl_error *err);
void kl_pass_close(kl_pass *pass);

/* A pass that yields one row at a time, on one thread. Set `pass`, and zero the rest. */
typedef struct {
    kl_pass pass;
    kl_input_block block;
    kl_row row; /* Its `line` counts from the start of its file, which is block.source. */
    uint64_t lines;
} kl_row_pass;

/* Sets *got to whether there was another row, good or bad. */
kl_code kl_row_pass_next(kl_row_pass *rows, bool *got, kl_error *err);
void kl_row_pass_close(kl_row_pass *rows);

/* Counts the bad records of a pass. Set the limit, and zero the rest. The owner frees `report`. */
typedef struct {
    uint64_t limit, count;
    uint32_t listed;
    kl_buf report; /* It has a line for each of the first few. */
} kl_skips;

/* Counts `lost` bad records at a line (from 0) of a source. Once the limit is exceeded, it fails with the
 * record's place and problem. */
kl_code kl_skips_add(kl_skips *skips, const kl_source *source, uint64_t line, uint64_t offset, uint32_t lost,
                     const char *problem, kl_error *err);
/* Appends a report of the skipped records, if there are any. */
void kl_skips_describe(const kl_skips *skips, kl_buf *out);
/* Logs now and then how far a long pass has come. Set the log, and zero the rest. */
typedef struct {
    const kl_log *log;
    uint64_t records, told_ms;
} kl_read_progress;

void kl_progress_add(kl_read_progress *progress, const char *what); /* Counts one record. */
/* Gives each line of a text to the log. */
void kl_log_lines(const kl_log *log, const kl_buf *lines);

#endif
