/* parent_source.h: finds the weights that a job starts from: the checkpoint of a finished job's model, or a
 * model file. It only reads, and only through storage. */
#ifndef KL_CHECKPOINT_PARENT_SOURCE_H
#define KL_CHECKPOINT_PARENT_SOURCE_H

#include "base/thread_pool.h"
#include "checkpoint/manifest.h"

/* It points into itself, so it must not be moved once open. */
typedef struct {
    kl_storage *storage, opened;
    json_t *description; /* It is the "parent" section of a child's spec (job/parent.h). */
    /* A job has these three. */
    kl_spec *spec;
    kl_catalog catalog;
    kl_manifest manifest;
    /* A model file has the rest. */
    kl_path key;
    json_t *header;
    uint64_t data_offset, size_bytes;
} kl_parent_source;

/* `url` is a job's folder or a model file, and `storage` is that folder if it is open already, or NULL. A
 * parent that is absent, unfinished or visibly damaged is refused by name. Close the source also after a
 * failure. */
kl_code kl_parent_source_open(kl_parent_source *source, kl_storage *storage, const char *url, kl_error *err);
void kl_parent_source_close(kl_parent_source *source);
/* Reads all of a job's checkpoint, to find damage before a child is begun. `pool` may be NULL. */
kl_code kl_parent_source_verify(kl_parent_source *source, kl_thread_pool *pool, kl_error *err);

/* Replaces `out` with exactly that range of a model file's tensor. */
kl_code kl_parent_source_read(kl_parent_source *source, const char *tensor, uint64_t offset,
                              size_t size_bytes, kl_buf *out, kl_error *err);

#endif
