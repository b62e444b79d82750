/* server_file.h: a server's checkpoint file: a header, then checksummed blocks, those of each partition
 * together.
 */
#ifndef KL_CHECKPOINT_SERVER_FILE_H
#define KL_CHECKPOINT_SERVER_FILE_H

#include "checkpoint/manifest.h"
#include "job/partition_map.h"
#include "params/partition.h"

typedef struct {
    size_t at, size; /* This is where the block lies in the batch. */
    size_t extent;
} kl_checkpoint_block;

/* Two threads take turns with a writer: the one that owns the partitions fills a batch, and then any thread
 * writes it. A zeroed writer owns nothing.
 */
typedef struct {
    kl_checkpoint_name name;
    kl_upload *upload;
    kl_extents extents;  /* At the end, the manifest lists those that are whole or hold changes. */
    uint64_t size_bytes; /* This much has been written so far. */
    size_t reading;      /* The next batch starts with this extent. */
    kl_buf batch;
    KL_LIST(kl_checkpoint_block) blocks;
} kl_block_writer;

/* Begins a snapshot of what changed after step `since` in every partition of which that server is the
 * primary. */
kl_code kl_block_writer_begin(kl_block_writer *writer, const char *checkpoint, const kl_map *map,
                              uint32_t server, kl_part *parts, int64_t since, kl_error *err);
void kl_block_writer_fill(kl_block_writer *writer, kl_part *parts, size_t batch_bytes);
/* Writes the batch. After the last, the file is durable. */
kl_code kl_block_writer_flush(kl_block_writer *writer, kl_storage *storage, kl_error *err);
/* Whether the batch that was filled last ends the file. */
bool kl_block_writer_finished(const kl_block_writer *writer);
/* A file that is not finished is dropped. */
void kl_block_writer_free(kl_block_writer *writer);

/* Opens a partition and restores it. Errors name the file. The caller closes the part, also after a failure.
 */
kl_code kl_blocks_restore(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                          uint32_t partition, kl_budget *budget, kl_part *part, kl_error *err);
/* Whether one of the manifest's files is there at its size, and if `thorough`, whether every block that a
 * restore would read of it is sound. */
kl_code kl_blocks_check(kl_storage *storage, const kl_manifest *manifest, uint32_t file, bool thorough,
                        kl_error *err);
/* The thorough check of one of the manifest's extents. */
kl_code kl_blocks_check_extent(kl_storage *storage, const kl_manifest *manifest, size_t extent,
                               kl_error *err);

#endif
