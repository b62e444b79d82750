#include "checkpoint/block_file.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { BLOCK_HEAD_BYTES = 8, USUAL_BLOCK_BYTES = 1 << 20, LARGEST_BLOCK_BYTES = 256 << 20 };

static const uint8_t file_head[12] = {'K', 'L', 'B', 'L', 'O', 'C',
                                      'K', 'S', 1,   0,   0,   0}; /* then the format */

kl_code kl_block_writer_begin(kl_block_writer *writer, const char *folder, const char *checkpoint,
                              const kl_map *map, uint32_t server, kl_part *parts, int64_t since,
                              kl_error *err) {
    writer->folder = kl_checkpoint_path(folder, checkpoint);
    writer->path = kl_checkpoint_path(folder, kl_checkpoint_file_of(checkpoint, server).text);
    writer->extents.count = writer->reading = writer->size_bytes = 0;
    if (!kl_list_reserve(&writer->extents, map->holders.count)) return kl_fail_memory(err);
    for (uint32_t p = 0; p < map->holders.count; p++) {
        if (kl_map_primary(map, p) != server) continue;
        writer->extents.at[writer->extents.count++] =
            (kl_extent){.partition = p, .whole = kl_part_snapshot_begin(&parts[p], since)};
    }
    return KL_OK;
}

bool kl_block_writer_finished(const kl_block_writer *writer) {
    return writer->reading == writer->extents.count;
}

void kl_block_writer_fill(kl_block_writer *writer, kl_part *parts, size_t batch_bytes) {
    kl_buf *batch = &writer->batch;
    batch->size = writer->blocks.count = 0;
    if (!writer->size_bytes) kl_write_bytes(batch, file_head, sizeof file_head);
    while (!kl_block_writer_finished(writer) && batch->size < batch_bytes &&
           kl_buf_extend(batch, BLOCK_HEAD_BYTES)) {
        size_t at = batch->size;
        kl_part_snapshot_read(&parts[writer->extents.at[writer->reading].partition],
                              KL_MIN(batch_bytes, USUAL_BLOCK_BYTES), batch);
        if (batch->size == at) {
            batch->size -= BLOCK_HEAD_BYTES;
            writer->reading++;
        } else if (!kl_list_push(&writer->blocks,
                                 (kl_checkpoint_block){at, batch->size - at, writer->reading})) {
            batch->failed = true;
        }
    }
}

static void seal_block(kl_block_writer *writer, const kl_checkpoint_block *block) {
    uint8_t *bytes = writer->batch.data + block->at;
    uint32_t head[2] = {(uint32_t)block->size, kl_crc32c(0, bytes, block->size)};
    memcpy(bytes - BLOCK_HEAD_BYTES, head, sizeof head);
    kl_extent *extent = &writer->extents.at[block->extent];
    if (!extent->size_bytes) extent->offset = writer->size_bytes + block->at - BLOCK_HEAD_BYTES;
    extent->size_bytes += BLOCK_HEAD_BYTES + block->size;
    extent->checksum = kl_crc32c(extent->checksum, head, sizeof head);
}

kl_code kl_block_writer_flush(kl_block_writer *writer, kl_disk *disk, kl_error *err) {
    if (writer->batch.failed) return kl_fail_memory(err);
    for (size_t b = 0; b < writer->blocks.count; b++) seal_block(writer, &writer->blocks.at[b]);
    bool first = !writer->size_bytes;
    kl_file *file;
    if ((first && kl_fs_make_folders(disk, writer->folder.text, err)) ||
        disk->open(disk, writer->path.text, first ? KL_FILE_CREATE : KL_FILE_APPEND, &file, NULL, err))
        return err->code;
    kl_code rc = disk->append(disk, file, writer->batch.data, writer->batch.size, err);
    if (!rc && kl_block_writer_finished(writer)) rc = disk->sync(disk, file, err);
    if (rc)
        disk->close(disk, file);
    else
        rc = disk->finish(disk, file, err);
    writer->size_bytes += writer->batch.size;
    kl_error ignored;
    if (rc) disk->remove(disk, writer->path.text, &ignored); /* the disk may be full */
    return rc;
}

void kl_block_writer_free(kl_block_writer *writer) {
    free(writer->extents.at);
    free(writer->blocks.at);
    kl_buf_free(&writer->batch);
    memset(writer, 0, sizeof *writer);
}

typedef struct {
    kl_disk *disk;
    kl_file *file;
    kl_path path;
    kl_buf block;
} source;

static kl_code damaged(const source *from, uint64_t offset, kl_error *err) {
    return kl_fail(err, KL_ECORRUPT, 0, "%s fails its checksum at byte %llu", from->path.text,
                   (unsigned long long)offset);
}

/* With no part, it only checks them. */
static kl_code load_blocks(source *from, const kl_extent *extent, kl_part *part, kl_error *err) {
    uint32_t checksum = 0;
    for (uint64_t at = extent->offset, end = at + extent->size_bytes; at < end;
         at += BLOCK_HEAD_BYTES + from->block.size) {
        uint32_t head[2];
        if (from->disk->read(from->disk, from->file, at, head, sizeof head, err)) return err->code;
        if (head[0] > LARGEST_BLOCK_BYTES || BLOCK_HEAD_BYTES + head[0] > end - at)
            return damaged(from, at, err);
        from->block.size = 0;
        uint8_t *bytes = kl_buf_extend(&from->block, head[0]);
        if (!bytes) return kl_fail_memory(err);
        if (from->disk->read(from->disk, from->file, at + BLOCK_HEAD_BYTES, bytes, head[0], err))
            return err->code;
        if (kl_crc32c(0, bytes, head[0]) != head[1]) return damaged(from, at, err);
        if (part && kl_part_load(part, kl_span_of(&from->block), err))
            return kl_wrap(err, "load %s", from->path.text);
        checksum = kl_crc32c(checksum, head, sizeof head);
    }
    return checksum == extent->checksum ? KL_OK : damaged(from, extent->offset, err);
}

/* The caller closes from->file, also after a failure. */
static kl_code open_source(source *from, const kl_catalog *catalog, const kl_manifest_file *file,
                           kl_error *err) {
    kl_disk *disk = from->disk;
    uint64_t size;
    uint8_t head[sizeof file_head];
    from->path = kl_checkpoint_path(catalog->folder, file->name.text);
    if (disk->open(disk, from->path.text, KL_FILE_READ, &from->file, &size, err)) return err->code;
    if (size != file->size_bytes)
        return kl_fail(err, KL_ECORRUPT, 0, "%s has %llu bytes instead of %llu", from->path.text,
                       (unsigned long long)size, (unsigned long long)file->size_bytes);
    if (disk->read(disk, from->file, 0, head, sizeof head, err)) return err->code;
    return memcmp(head, file_head, sizeof head) ? damaged(from, 0, err) : KL_OK;
}

kl_code kl_blocks_check(kl_disk *disk, const kl_catalog *catalog, const kl_manifest *manifest, uint32_t file,
                        bool thorough, kl_error *err) {
    source from = {.disk = disk};
    kl_code rc = KL_OK;
    for (size_t e = 0; !rc && e < manifest->extents.count; e++) {
        if (manifest->extents.at[e].file != file) continue;
        if (!from.file) rc = open_source(&from, catalog, &manifest->files.at[file], err);
        if (!rc && thorough) rc = load_blocks(&from, &manifest->extents.at[e], NULL, err);
    }
    disk->close(disk, from.file);
    kl_buf_free(&from.block);
    return rc;
}

static size_t first_extent(const kl_manifest *manifest, uint32_t partition) {
    size_t low = 0, high = manifest->extents.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (manifest->extents.at[middle].partition < partition)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

kl_code kl_blocks_restore(kl_disk *disk, const kl_catalog *catalog, const kl_manifest *manifest,
                          uint32_t partition, kl_budget *budget, kl_part *part, kl_error *err) {
    source from = {.disk = disk};
    kl_code rc = kl_part_open(part, catalog->spec, partition, budget, err);
    for (size_t e = first_extent(manifest, partition); !rc && e < manifest->extents.count; e++) {
        const kl_extent *extent = &manifest->extents.at[e];
        if (extent->partition != partition) break;
        rc = open_source(&from, catalog, &manifest->files.at[extent->file], err);
        if (!rc) rc = load_blocks(&from, extent, part, err);
        disk->close(disk, from.file);
    }
    if (!rc && !kl_part_loaded(part, manifest->step))
        rc = kl_fail(err, KL_ECORRUPT, 0, "%s is of a later step than its manifest", from.path.text);
    kl_buf_free(&from.block);
    return rc;
}
