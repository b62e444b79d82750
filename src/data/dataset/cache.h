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

/* The names are hidden, in case the folder also holds data. */
#define KL_RECORDS_PREFIX ".kilter-records-"
#define KL_NOTE_PREFIX ".kilter-source-"

/* What a kind of place provides. */
typedef struct {
    /* Opens the records of these files as they are now, and parses them if need be, once for all the
     * processes that ask. The caller closes *out, also after a failure. */
    kl_code (*open)(const kl_cache_request *request, const kl_input *input, kl_cache *out, kl_error *err);
    /* Opens the records that a note leads to. It is given a closed cache that has been loaded from that note.
     */
    kl_code (*open_noted)(const kl_cache_request *request, const kl_input *input, kl_cache *cache,
                          kl_error *err);
    /* Replaces damaged records with the same ones; only cache->fd or cache->segments changes. KL_EDATA if the
     * files no longer hold them. */
    kl_code (*repair)(const kl_cache_request *request, const kl_input *input, kl_cache *cache, kl_error *err);
    /* Writes a note that leads to these records, as a pin. */
    kl_code (*write_pin)(const kl_cache *cache, const kl_input *input, const char *pin, kl_error *err);
    /* It works as kl_cache_load_note does. */
    kl_code (*read_pin)(const char *pin, kl_cache *cache, kl_input *input, kl_error *err);
} kl_cache_backend;

extern const kl_cache_backend kl_folder_cache;

/* Hashes a request's options and its paths as they were written, whatever the files hold. */
uint64_t kl_cache_key(const kl_cache_request *request);
/* Whether the files here are the very ones that were parsed, and unchanged. */
bool kl_cache_is_current(const kl_cache_request *request, const kl_input *input, const kl_cache *cache);

/* The rest is for back ends. */

kl_path kl_cache_name(const char *prefix, uint64_t id);
/* Hashes the options and the files' versions, and raises *changed_us as kl_files_stamp does. */
kl_code kl_cache_stamp(const kl_cache_request *request, const kl_input *input, uint64_t *stamp,
                       uint64_t *changed_us, kl_error *err);
/* Returns the columns by which test data is read, or NULL for training data. */
const kl_columns *kl_cache_given_columns(const kl_cache_request *request);
/* Fails if the files have changed since built->stamp, or if `damaged` is not NULL and had other records. */
kl_code kl_cache_check_built(const kl_cache_request *request, const kl_input *input, const kl_cache *built,
                             const kl_cache *damaged, kl_error *err);
/* Turns the error of a repair into one that gives the remedy. */
kl_code kl_cache_fail_lost(const kl_cache *cache, kl_error *err);

#endif
