/* cache_file.h: the two kinds of file in a cache. Records, with their index:
 *
 *     chunks | index | u64 size of the index | u64 its hash | u64 magic
 *
 * A chunk is records back to back, then a u32 for the end of each. Chunks are cut by parsed size and the
 * index has only their table, their labels and the columns, so the whole file depends on the records alone. A
 * source note has the rest, which is where they came from, and ends in the same three numbers. Both can be
 * made again from the data, so they are checksummed rather than synced. */
#ifndef KL_DATA_DATASET_CACHE_FILE_H
#define KL_DATA_DATASET_CACHE_FILE_H

#include "base/fs.h"
#include "data/dataset/index_build.h"

/* "kldata6". It changes whenever files would be parsed or kept otherwise. */
#define KL_CACHE_MAGIC 0x36617461646c6bU

typedef struct {
    uint64_t offset, hash;
    uint32_t size, records;
    uint64_t label; /* The label that all its records have, or KL_NO_LABEL if they differ. */
} kl_cache_chunk;

/* A cache that is zeroed but for an fd of -1 is closed. */
typedef struct {
    int fd;
    kl_path path;
    KL_LIST(kl_cache_chunk) chunks;
    /* Its columns come from the file of records, and the rest from the source note. */
    kl_index_build index_build;
    kl_buf columns_json;  /* It is NUL-terminated. */
    uint64_t fingerprint; /* The hash of the records alone. A job's spec holds it. */
    uint64_t content;     /* The hash of the index, which covers the records and the columns. */
    uint64_t stamp;       /* The hash of the options and the files' metadata at the time of parsing. */
} kl_cache;

/* Parses the input into a new file at `path`. Sets cache->content, and cache->index_build except for its
 * columns. With `columns`, the input is read by those, as test data with `labels`. */
kl_code kl_cache_write_records(const char *path, const kl_input *input, const kl_data_options *options,
                               const kl_columns *columns, kl_label_use labels, kl_cache *cache,
                               kl_error *err);
/* Opens cache->path, and holds a shared flock on it until it is closed. False, with nothing changed, if the
 * file is absent, or its index is damaged or is not that of cache->content. */
bool kl_cache_load_records(kl_cache *cache);
/* Says whether the file ends with this version's footer. */
bool kl_cache_has_magic(int fd);

kl_code kl_cache_write_note(const char *path, const kl_cache *cache, const kl_input *input, kl_error *err);
/* Sets the content, the stamp and the index_build (except for its columns) of a closed cache, and adds to
 * both of the input's lists of files. KL_ENOTFOUND if the note is absent or damaged. */
kl_code kl_cache_load_note(const char *path, kl_cache *cache, kl_input *input, kl_error *err);

void kl_cache_close(kl_cache *cache);

#endif
