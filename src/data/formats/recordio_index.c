#include "data/formats/recordio_index.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/fs.h"
#include "data/formats/file_list.h"
#include "data/formats/recordio.h"

typedef struct {
    kl_file *file;
    uint64_t size;
} open_file;

static kl_code read_header(open_file f, uint64_t offset, uint8_t *header, uint32_t *stored_bytes,
                           kl_error *err) {
    if (offset > f.size || f.size - offset < KL_RECORDIO_HEADER_BYTES)
        return kl_fail(err, KL_EDATA, 0, "the file is cut short");
    if (kl_file_read(f.file, offset, header, KL_RECORDIO_HEADER_BYTES, err)) return kl_error_code(err);
    const char *problem = kl_recordio_measure(header, stored_bytes);
    return problem ? kl_fail(err, KL_EDATA, 0, "%s", problem) : KL_OK;
}

static kl_code index_file(kl_recordio_index *chunks, size_t file, kl_error *err) {
    const char *path = chunks->files.at[file];
    open_file f;
    kl_code rc = kl_file_open(path, KL_FILE_READ, &f.file, &f.size, err);
    for (uint64_t offset = 0; !rc && offset < f.size;) {
        uint8_t header[KL_RECORDIO_HEADER_BYTES];
        uint32_t stored_bytes = 0;
        if (read_header(f, offset, header, &stored_bytes, err))
            rc = kl_wrap(err, "%s, offset %" PRIu64, path, offset);
        else if (!kl_list_push(&chunks->list, (kl_recordio_chunk){offset, file}))
            rc = kl_fail_memory(err);
        offset += sizeof header + stored_bytes;
    }
    kl_file_close(f.file);
    return rc;
}

kl_code kl_recordio_index_index(const char *const *patterns, size_t count, const kl_log *log,
                                kl_recordio_index *chunks, kl_error *err) {
    if (!count) return kl_fail(err, KL_EINVAL, 0, "no dataset specified");
    for (size_t i = 0; i < count; i++) {
        if (kl_is_bucket_url(patterns[i]))
            return kl_fail(err, KL_EINVAL, 0,
                           "%s is in a bucket, which Paddle's task queue does not read: copy the files",
                           patterns[i]);
        kl_code rc = kl_files_expand(patterns[i], NULL, &chunks->files, err);
        if (rc && rc != KL_ENOTFOUND && err->os_errno != ENOENT) return rc;
        if (rc && count == 1)
            return kl_fail(err, KL_EDATA, 0, "no valid dataset specified: no file matches %s", *patterns);
        if (rc) kl_logf(log, "no file matches %s", patterns[i]);
    }
    if (kl_files_check_regular(&chunks->files, err)) return err->code;
    for (size_t file = 0; file < chunks->files.count; file++)
        if (index_file(chunks, file, err)) return err->code;
    if (chunks->list.count) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "no valid dataset specified: there are no records in %s%s", *patterns,
                   count > 1 ? " or the other paths" : "");
}

void kl_recordio_index_free(kl_recordio_index *chunks) {
    kl_strings_free(&chunks->files);
    free(chunks->list.at);
    *chunks = (kl_recordio_index){0};
}

static kl_code read_chunk(open_file f, uint64_t offset, kl_buf *records, kl_error *err) {
    uint8_t header[KL_RECORDIO_HEADER_BYTES];
    uint32_t size = 0;
    if (read_header(f, offset, header, &size, err)) return kl_error_code(err);
    if (f.size - offset - sizeof header < size) return kl_fail(err, KL_EDATA, 0, "the file is cut short");
    char *stored = malloc((size_t)size + 1);
    kl_code rc =
        stored ? kl_file_read(f.file, offset + sizeof header, stored, size, err) : kl_fail_memory(err);
    const char *problem = rc ? NULL : kl_recordio_unpack(header, (kl_text){stored, size}, records);
    free(stored);
    if (records->failed) return kl_fail_memory(err);
    return problem ? kl_fail(err, KL_EDATA, 0, "%s", problem) : rc;
}

kl_code kl_recordio_index_read(const kl_recordio_index *chunks, size_t index, kl_buf *records,
                               kl_error *err) {
    kl_recordio_chunk chunk = chunks->list.at[index];
    const char *path = chunks->files.at[chunk.file];
    open_file f;
    records->size = 0;
    kl_code rc = kl_file_open(path, KL_FILE_READ, &f.file, &f.size, err);
    if (!rc && read_chunk(f, chunk.offset, records, err))
        rc = kl_wrap(err, "%s, offset %" PRIu64, path, chunk.offset);
    kl_file_close(f.file);
    return rc;
}

/* A chunk is its offset, then its path with a NUL. The path is empty if it is that of the chunk before. */
void kl_recordio_index_encode(const kl_recordio_index *chunks, size_t first, size_t count, kl_buf *out) {
    for (size_t i = first; i < first + count; i++) {
        const kl_recordio_chunk *chunk = &chunks->list.at[i];
        const char *path = i > first && chunk[-1].file == chunk->file ? "" : chunks->files.at[chunk->file];
        kl_write_u64(out, chunk->offset);
        kl_write_bytes(out, path, strlen(path) + 1);
    }
}

bool kl_recordio_index_decode(kl_reader *in, kl_recordio_index *chunks) {
    while (in->left) {
        uint64_t offset = kl_read_u64(in);
        const char *path = (const char *)kl_read_bytes(in, strnlen((const char *)in->at, in->left) + 1);
        if (!path || (*path && !kl_strings_add(&chunks->files, path)) || !chunks->files.count) return false;
        if (!kl_list_push(&chunks->list, (kl_recordio_chunk){offset, chunks->files.count - 1})) return false;
    }
    return true;
}
