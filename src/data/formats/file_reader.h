/* file_reader.h: opens one data file in whatever format it has, and reads it block by block. One thread at a
 * time may cut a source, while any number parse its blocks. */
#ifndef KL_DATA_FORMATS_FILE_READER_H
#define KL_DATA_FORMATS_FILE_READER_H

#include "data/formats/format.h"

/* Sets *out to the settings that a value of --format stands for. */
kl_code kl_format_by_name(const char *name, kl_read_settings *out, kl_error *err);
/* Returns the binary or text format whose signature `head` starts with, or NULL. */
const kl_format *kl_format_detect(kl_text head, bool binary);

/* Both paths and the settings must outlive the source, and `label_path` may be NULL. The caller owns *out,
 * which is NULL on failure. */
kl_code kl_source_open(const char *path, const char *label_path, const kl_read_settings *settings,
                       kl_source **out, kl_error *err);
/* The same, but it takes over `reader` as kl_stream_adopt does. */
kl_code kl_source_adopt(const char *path, kl_bucket_reader *reader, const char *label_path,
                        const kl_read_settings *settings, kl_source **out, kl_error *err);
void kl_source_close(kl_source *source); /* accepts NULL */
/* Overwrites `block` with the source's next block, which may hold no record. */
kl_code kl_source_cut(kl_source *source, kl_input_block *block, kl_error *err);
/* Overwrites `row` with the block's next record, good or bad. Returns false at the end of the block. */
bool kl_block_parse(kl_input_block *block, kl_row *row);

#endif
