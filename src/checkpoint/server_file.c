#include "checkpoint/server_file.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { BLOCK_HEAD_BYTES = 8, USUAL_BLOCK_BYTES = 1 << 20, LARGEST_BLOCK_BYTES = 256 << 20 };

static const uint8_t file_head[12] = {'K', 'L', 'B', 'L', 'O', 'C', 'K',
                                      'S', 1,   0,   0,   0}; /* The last four are the format's version. */

kl_code kl_block_writer_begin(kl_block_writer *writer, const char *checkpoint, const kl_map *map,
                              uint32_t server, kl_part *parts, int64_t since, kl_error *err) {
    writer->name = kl_checkpoint_file_of(checkpoint, server);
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

kl_code kl_block_writer_flush(kl_block_writer *writer, kl_storage *storage, kl_error *err) {
    if (writer->batch.failed) return kl_fail_memory(err);
    for (size_t b = 0; b < writer->blocks.count; b++) seal_block(writer, &writer->blocks.at[b]);
    if (!writer->upload &&
        kl_storage_begin_put(storage, kl_checkpoint_key(writer->name.text).text, &writer->upload, err))
        return err->code;
    kl_code rc = kl_upload_write(writer->upload, writer->batch.data, writer->batch.size, err);
    writer->size_bytes += writer->batch.size;
    if (!rc && !kl_block_writer_finished(writer)) return KL_OK;
    if (!rc) rc = kl_upload_commit(writer->upload, KL_PUT_DURABLE, err);
    kl_upload_end(writer->upload);
    writer->upload = NULL;
    return rc;
}

void kl_block_writer_free(kl_block_writer *writer) {
    kl_upload_end(writer->upload);
    free(writer->extents.at);
    free(writer->blocks.at);
    kl_buf_free(&writer->batch);
    memset(writer, 0, sizeof *writer);
}

/* One checkpoint file that is being read. */
typedef struct {
    kl_storage *storage;
    const kl_manifest_file *file;
    kl_buf bytes;
} block_reader;

static kl_path name_of(const block_reader *from) {
    return kl_storage_name(from->storage, kl_checkpoint_key(from->file->name.text).text);
}

static kl_code damaged(const block_reader *from, uint64_t offset, kl_error *err) {
    return kl_fail(err, KL_ECORRUPT, 0, "%s fails its checksum at byte %llu", name_of(from).text,
                   (unsigned long long)offset);
}

/* Replaces from->bytes with exactly that range of the file. */
static kl_code fetch(block_reader *from, uint64_t offset, size_t n, kl_error *err) {
    uint64_t size;
    from->bytes.size = 0;
    if (kl_storage_get_range(from->storage, kl_checkpoint_key(from->file->name.text).text, offset, n,
                             &from->bytes, &size, err))
        return err->code;
    if (size != from->file->size_bytes)
        return kl_fail(err, KL_ECORRUPT, 0, "%s has %llu bytes instead of %llu", name_of(from).text,
                       (unsigned long long)size, (unsigned long long)from->file->size_bytes);
    return from->bytes.size == n ? KL_OK : damaged(from, offset, err);
}

/* With no part, it only checks the blocks. Each request fetches a block and the head of the next. */
static kl_code load_blocks(block_reader *from, const kl_extent *extent, kl_part *part, kl_error *err) {
    uint32_t checksum = 0, head[2];
    uint64_t at = extent->offset, end = at + extent->size_bytes;
    if (at < end && fetch(from, at, sizeof head, err)) return err->code;
    while (at < end) {
        memcpy(head, from->bytes.data + from->bytes.size - sizeof head, sizeof head);
        if (head[0] > LARGEST_BLOCK_BYTES || BLOCK_HEAD_BYTES + head[0] > end - at)
            return damaged(from, at, err);
        uint64_t next = at + BLOCK_HEAD_BYTES + head[0];
        if (fetch(from, at + BLOCK_HEAD_BYTES, head[0] + (next < end ? sizeof head : 0), err))
            return err->code;
        kl_span block = {from->bytes.data, head[0]};
        if (kl_crc32c(0, block.data, block.size) != head[1]) return damaged(from, at, err);
        if (part && kl_part_load(part, block, err)) return kl_wrap(err, "load %s", name_of(from).text);
        checksum = kl_crc32c(checksum, head, sizeof head);
        at = next;
    }
    return checksum == extent->checksum ? KL_OK : damaged(from, extent->offset, err);
}

/* Turns to that file, and checks its header unless it is the file that was read last. */
static kl_code open_file(block_reader *from, const kl_manifest_file *file, kl_error *err) {
    if (from->file == file) return KL_OK;
    from->file = file;
    if (fetch(from, 0, sizeof file_head, err)) return err->code;
    return memcmp(from->bytes.data, file_head, sizeof file_head) ? damaged(from, 0, err) : KL_OK;
}

kl_code kl_blocks_check(kl_storage *storage, const kl_manifest *manifest, uint32_t file, bool thorough,
                        kl_error *err) {
    block_reader from = {.storage = storage};
    kl_code rc = KL_OK;
    for (size_t e = 0; !rc && e < manifest->extents.count; e++) {
        if (manifest->extents.at[e].file != file) continue;
        rc = open_file(&from, &manifest->files.at[file], err);
        if (!rc && thorough) rc = load_blocks(&from, &manifest->extents.at[e], NULL, err);
    }
    kl_buf_free(&from.bytes);
    return rc;
}

kl_code kl_blocks_check_extent(kl_storage *storage, const kl_manifest *manifest, size_t extent,
                               kl_error *err) {
    const kl_extent *checked = &manifest->extents.at[extent];
    block_reader from = {.storage = storage, .file = &manifest->files.at[checked->file]};
    kl_code rc = load_blocks(&from, checked, NULL, err);
    kl_buf_free(&from.bytes);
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

kl_code kl_blocks_restore(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                          uint32_t partition, kl_budget *budget, kl_part *part, kl_error *err) {
    block_reader from = {.storage = storage};
    kl_code rc = kl_part_open(part, catalog->spec, partition, budget, err);
    for (size_t e = first_extent(manifest, partition); !rc && e < manifest->extents.count; e++) {
        const kl_extent *extent = &manifest->extents.at[e];
        if (extent->partition != partition) break;
        rc = open_file(&from, &manifest->files.at[extent->file], err);
        if (!rc) rc = load_blocks(&from, extent, part, err);
    }
    if (!rc && !kl_part_loaded(part, manifest->step))
        rc = kl_fail(err, KL_ECORRUPT, 0, "%s is of a later step than its manifest",
                     from.file ? name_of(&from).text : manifest->name.text);
    kl_buf_free(&from.bytes);
    return rc;
}
