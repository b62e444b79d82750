/* input.h: the options checked, the files listed, and their blocks one after another. */
#ifndef KL_DATA_FORMATS_INPUT_H
#define KL_DATA_FORMATS_INPUT_H

#include "data/formats/permissions.h"
#include "data/formats/source.h"
#include "kilter/data.h"

enum { KL_MAX_PARSE_THREADS = 64 };

typedef struct {
    kl_strings files;
    kl_strings label_files; /* none, or one for each file of IDX images */
    kl_read_settings settings;
    uint32_t threads;
} kl_input;

/* `avoid` is as for kl_files_expand. It borrows options->label. The caller frees *out, also after a failure.
 */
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
/* Says that the files hold no records. */
kl_code kl_input_fail_empty(const kl_input *input, kl_error *err);

/* One pass over the input. Set the first four fields, and zero the rest. */
typedef struct {
    const kl_input *input;
    kl_read_settings settings;
    /* Called for each source that is not empty. `settings` may change, for the files after it. */
    kl_code (*opened)(void *context, kl_source *source, kl_error *err);
    void *context;
    size_t next_file;
    kl_source *source;
} kl_pass;

static inline bool kl_pass_over(const kl_pass *pass) {
    return !pass->source && pass->next_file == pass->input->files.count;
}
/* Cuts the next block, of a pass that is not over. Whoever gets the `last` block of a source closes the
 * source. After a failure the block has none. */
kl_code kl_pass_cut(kl_pass *pass, kl_input_block *block, kl_error *err);
void kl_pass_close(kl_pass *pass);

/* A pass row by row, on one thread. Zeroed but for `pass`. */
typedef struct {
    kl_pass pass;
    kl_input_block block;
    kl_row row; /* its `line` counts from the start of its file, block.source */
    uint64_t lines;
} kl_row_pass;

/* Sets *got to whether there was another row, good or bad. */
kl_code kl_row_pass_next(kl_row_pass *rows, bool *got, kl_error *err);
void kl_row_pass_close(kl_row_pass *rows);

/* The bad records of a pass. Zeroed but for the limit; the owner frees `report`. */
typedef struct {
    uint64_t limit, count;
    uint32_t listed;
    kl_buf report; /* lines that name the first few */
} kl_skips;

/* Counts `lost` bad records at a line (from 0) of a source. Over the limit, it fails with the place and
 * cause. */
kl_code kl_skips_add(kl_skips *skips, const kl_source *source, uint64_t line, uint64_t offset, uint32_t lost,
                     const char *problem, kl_error *err);
/* Appends lines about them, if there are any. */
void kl_skips_describe(const kl_skips *skips, kl_buf *out);
/* Tells a log now and then how far a long pass has come. Zeroed but for the log. */
typedef struct {
    const kl_log *log;
    uint64_t records, told_ms;
} kl_read_progress;

void kl_progress_add(kl_read_progress *progress, const char *what); /* one record */
/* Gives each line of a text to the log. */
void kl_log_lines(const kl_log *log, const kl_buf *lines);

#endif
