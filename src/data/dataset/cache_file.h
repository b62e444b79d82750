/* cache_file.h: the two kinds of file in a cache. Records, with their index:
 *
 *     chunks | index | u64 size of the index | u64 its hash | u64 magic
 *
 * A chunk is records back to back, then a u32 for the end of each. Chunks are cut by parsed size and the
 * index has only their table, their labels and the columns, so the whole file depends on the records alone. A
 * source note has the rest, which is where they came from. The index and the note are sealed
 * (sealed_bytes.h). */
#ifndef KL_DATA_DATASET_CACHE_FILE_H
#define KL_DATA_DATASET_CACHE_FILE_H

#include "base/fs.h"
#include "data/dataset/index_build.h"
#include "data/dataset/sealed_bytes.h"
#include "data/dataset/segments.h"

typedef struct {
    uint64_t offset, hash;
    uint32_t size, records;
    uint64_t label; /* The label that all its records have, or KL_NO_LABEL if they differ. */
} kl_cache_chunk;

/* A cache that is zeroed but for an fd of -1 is closed. */
typedef struct {
    int fd;
    kl_path path;
    kl_storage bucket;    /* If the cache is in a bucket, this is its folder, and there is no fd. */
    kl_segments segments; /* These then hold the chunks. */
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
/* The same for records that `source` stores by itself. It fills the empty `index`, which the caller frees. */
kl_code kl_cache_index_records(const kl_record_source *source, const kl_input *input,
                               const kl_data_options *options, const kl_columns *columns, kl_label_use labels,
                               kl_cache *cache, kl_buf *index, kl_error *err);
/* These write and read what stands for a file of records in a bucket: the list of segments, and the index.
 * The second fails as kl_cache_load_records does. */
void kl_cache_encode_segmented(const kl_segments *segments, const kl_buf *index, kl_buf *out);
bool kl_cache_decode_segmented(const kl_buf *bytes, kl_cache *cache);
/* Opens cache->path, and holds a shared flock on it until it is closed. False, with nothing changed, if the
 * file is absent, or its index is damaged or is not that of cache->content. */
bool kl_cache_load_records(kl_cache *cache);
/* Says whether the file ends with this version's footer. */
bool kl_cache_has_magic(int fd);

/* The next two do the work of the two after them, in memory. */
void kl_cache_encode_note(const kl_cache *cache, const kl_input *input, kl_buf *note);
bool kl_cache_decode_note(const kl_buf *note, kl_cache *cache, kl_input *input);
kl_code kl_cache_write_note(const char *path, const kl_cache *cache, const kl_input *input, kl_error *err);
/* Sets the content, the stamp and the index_build (except for its columns) of a closed cache, and adds to
 * both of the input's lists of files. KL_ENOTFOUND if the note is absent or damaged. */
kl_code kl_cache_load_note(const char *path, kl_cache *cache, kl_input *input, kl_error *err);

void kl_cache_close(kl_cache *cache);

#endif
