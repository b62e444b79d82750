/* cache.h: the folder in which a data set's parsed records are kept, for any number of processes and hosts.
 *
 * A file of records is named by its content, so copies of the data share one. A small source note, named by
 * the options and by the inodes, sizes and times of the files, leads to it without reading them. A pin
 * (pinned_data.h) is a copy of that note. cache_file.h has the formats. */
#ifndef KL_DATA_DATASET_CACHE_H
#define KL_DATA_DATASET_CACHE_H

#include "data/dataset/cache_file.h"

/* What to parse, and where to keep it. Everything is borrowed. */
typedef struct {
    const kl_data_options *options;
    const char *folder;       /* With NULL, the records go in a temporary file that has no name. */
    const kl_cache *training; /* If not NULL, this is test data, to be read by the columns of that. */
    kl_label_use labels;      /* Only test data uses this. */
} kl_cache_request;

/* Opens the records of these files as they are now, and parses them if need be: one process at a time, so
 * that the others find the result. The caller closes *out, also after a failure. */
kl_code kl_cache_open(const kl_cache_request *request, const kl_input *input, kl_cache *out, kl_error *err);

/* Hashes a request's options and its paths as they were written, whatever the files hold. */
uint64_t kl_cache_key(const kl_cache_request *request);
/* Writes a pin that leads to these records. */
kl_code kl_cache_pin(const kl_cache *cache, const kl_input *input, const char *pin, kl_error *err);
/* Opens the records that a pin leads to, and sets *input to the files that they came from. KL_ENOTFOUND if
 * there is no such pin. The caller frees *input and closes *out, also after a failure. */
kl_code kl_cache_open_pinned(const kl_cache_request *request, const char *pin, kl_input *input, kl_cache *out,
                             kl_error *err);
/* Whether the files here are the very ones that were parsed, and unchanged. */
bool kl_cache_is_current(const kl_cache_request *request, const kl_input *input, const kl_cache *cache);

/* Replaces a damaged file with one of the same records; only cache->fd changes. KL_EDATA if the files no
 * longer hold them. */
kl_code kl_cache_repair(const kl_cache_request *request, const kl_input *input, kl_cache *cache,
                        kl_error *err);

#endif
