/* manifest.h: the list that makes a checkpoint: for each partition, the extents that restore it, in order.
 *
 * A checkpoint exists once its manifest does. docs/formats.md describes the files. */
#ifndef KL_CHECKPOINT_MANIFEST_H
#define KL_CHECKPOINT_MANIFEST_H

#include "job/commit.h"
#include "job/spec.h"
#include "storage/storage.h"

#define KL_MANIFEST_FILE "manifest.json"

/* The name of a checkpoint, or of a file below checkpoints/. Names of later checkpoints sort later. */
typedef struct {
    char text[80];
} kl_checkpoint_name;

kl_checkpoint_name kl_checkpoint_name_of(kl_generation generation, int64_t step);
kl_checkpoint_name kl_checkpoint_file_of(const char *checkpoint, uint32_t server);
/* Gives 0 unless `name` is that of a checkpoint. */
uint32_t kl_checkpoint_term(const char *name);
/* `name` must be that of a checkpoint. */
uint32_t kl_checkpoint_step(const char *name);
/* The storage key of a checkpoint, or of one of its files. */
kl_path kl_checkpoint_key(const char *name);
kl_path kl_manifest_key(const char *checkpoint);

/* The blocks of one partition in one file. */
typedef struct {
    uint32_t partition, file;
    bool whole; /* If it is not whole, it holds changes to the extents before it. */
    uint64_t offset, size_bytes;
    uint32_t checksum; /* This covers the sizes and checksums of its blocks. */
} kl_extent;

typedef KL_LIST(kl_extent) kl_extents;
void kl_extent_codec(kl_codec *codec, kl_extent *extent);

typedef struct {
    kl_checkpoint_name name;
    uint64_t size_bytes;
} kl_manifest_file;

/* A zeroed manifest stands for no checkpoint. */
typedef struct {
    kl_checkpoint_name name;
    int64_t step;
    kl_buf commit;
    uint32_t depth; /* This counts the checkpoints since the last that needed no earlier file. */
    KL_LIST(kl_manifest_file) files;
    kl_extents extents; /* These are sorted by partition. */
} kl_manifest;

void kl_manifest_free(kl_manifest *manifest);

/* Completes a manifest that lists only what was newly written, in any order, with what it needs of `parent`.
 */
kl_code kl_manifest_inherit(kl_manifest *manifest, const kl_manifest *parent, const kl_spec *spec,
                            kl_error *err);
/* Gives the size of all its files, or only of those that were written for it. */
uint64_t kl_manifest_bytes(const kl_manifest *manifest, bool own);
/* Whether the next checkpoint should write everything afresh: changes have piled up, or save little. */
bool kl_manifest_needs_compacting(const kl_manifest *manifest);
bool kl_manifest_uses(const kl_manifest *manifest, const char *file);

/* The job that a storage's checkpoints must belong to. */
typedef struct {
    uint64_t job_id;
    const kl_spec *spec;
} kl_catalog;

/* Checks that all the files are there, and then writes the manifest durably. */
kl_code kl_manifest_write(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                          kl_error *err);
/* The caller frees *out, also after a failure. KL_ENOTFOUND: the checkpoint was never finished. */
kl_code kl_manifest_read(kl_storage *storage, const kl_catalog *catalog, const char *name, kl_manifest *out,
                         kl_error *err);

#endif
