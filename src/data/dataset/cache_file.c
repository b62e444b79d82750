#include "data/dataset/cache_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "data/formats/binary_records.h"

enum { CHUNK_BYTES = 256 << 10 };

/* ---- What both kinds of file end in ---- */

/* Gives the offset of the index, or -1. */
static off_t read_footer(int fd, uint64_t footer[KL_FOOTER_FIELDS]) {
    const ssize_t size = KL_FOOTER_FIELDS * sizeof *footer;
    struct stat status;
    if (fstat(fd, &status) || status.st_size < size) return -1;
    off_t end = status.st_size - size;
    bool ok = pread(fd, footer, (size_t)size, end) == size && footer[KL_FOOTER_MAGIC] == KL_CACHE_MAGIC &&
              footer[KL_FOOTER_SIZE] <= (uint64_t)KL_MIN(end, INT32_MAX);
    return ok ? end - (off_t)footer[KL_FOOTER_SIZE] : -1;
}

/* Reads the index with its footer. Returns its offset, or -1. */
static off_t read_index(int fd, kl_buf *index) {
    uint64_t footer[KL_FOOTER_FIELDS];
    off_t at = read_footer(fd, footer);
    bool ok = at >= 0 && kl_buf_extend(index, footer[KL_FOOTER_SIZE] + sizeof footer) &&
              pread(fd, index->data, index->size, at) == (ssize_t)index->size;
    return ok ? at : -1;
}

bool kl_cache_has_magic(int fd) { return read_footer(fd, (uint64_t[KL_FOOTER_FIELDS]){0}) >= 0; }

/* ---- Records ---- */

typedef struct {
    const char *path; /* With NULL, the chunks are only measured. */
    kl_atomic_file output;
    kl_buf chunk, ends, table, labels;
    uint64_t label; /* As in kl_cache_chunk, for the records of `chunk`. */
} writer;

static kl_code start(void *context, kl_error *err) {
    writer *w = context;
    kl_atomic_file_close(&w->output);
    w->chunk.size = w->ends.size = w->table.size = w->labels.size = 0;
    return w->path ? kl_atomic_file_open(&w->output, w->path, err) : KL_OK;
}

static kl_code append(writer *w, const kl_buf *bytes, kl_error *err) {
    if (bytes->failed) return kl_fail_memory(err);
    return w->path ? kl_file_append(w->output.file, bytes->data, bytes->size, err) : KL_OK;
}

static kl_code flush(writer *w, kl_error *err) {
    if (w->ends.failed) return kl_fail_memory(err);
    if (!w->ends.size) return KL_OK;
    kl_write_bytes(&w->chunk, w->ends.data, w->ends.size);
    kl_write_u64(&w->table, kl_hash(w->chunk.data, w->chunk.size, 0));
    kl_write_u32(&w->table, (uint32_t)w->chunk.size);
    kl_write_u32(&w->table, (uint32_t)(w->ends.size / 4));
    kl_write_u64(&w->labels, w->label);
    kl_code rc = append(w, &w->chunk, err);
    w->chunk.size = w->ends.size = 0;
    return rc;
}

static kl_code add(void *context, kl_text record, kl_error *err) {
    writer *w = context;
    uint64_t label;
    memcpy(&label, record.at, sizeof label);
    w->label = !w->ends.size || label == w->label ? label : KL_NO_LABEL;
    kl_write_bytes(&w->chunk, record.at, record.size);
    kl_write_u32(&w->ends, (uint32_t)w->chunk.size);
    return w->chunk.size + w->ends.size < CHUNK_BYTES ? KL_OK : flush(w, err);
}

static kl_code write_index(writer *w, const kl_columns *columns, kl_buf *index, uint64_t *hash,
                           kl_error *err) {
    json_t *json = kl_columns_to_json(columns, true);
    char *text = json ? json_dumps(json, JSON_COMPACT) : NULL;
    index->failed = !text || w->table.failed || w->labels.failed;
    kl_write_sized(index, w->table.data, w->table.size);
    kl_write_sized(index, w->labels.data, w->labels.size);
    kl_write_sized(index, text, text ? strlen(text) : 0);
    *hash = kl_seal(index);
    kl_code rc = append(w, index, err);
    free(text);
    json_decref(json);
    return rc;
}

static kl_code write_records(const char *path, const kl_record_source *source, const kl_input *input,
                             const kl_data_options *options, const kl_columns *columns, kl_label_use labels,
                             kl_cache *cache, kl_buf *index, kl_error *err) {
    writer w = {.path = path};
    kl_record_sink sink = {start, add, &w, source};
    kl_index_build *built = &cache->index_build;
    kl_code rc = columns ? kl_index_build_scan(input, options, columns, labels, &sink, built, err)
                         : kl_index_build_run(input, options, KL_PURPOSE_TRAIN, &sink, built, err);
    if (!rc) rc = flush(&w, err);
    if (!rc) rc = write_index(&w, columns ? columns : &built->columns, index, &cache->content, err);
    if (!rc && path) rc = kl_atomic_file_publish(&w.output, false, err);
    kl_columns_free(&built->columns);
    kl_atomic_file_close(&w.output);
    kl_buf_free(&w.chunk);
    kl_buf_free(&w.ends);
    kl_buf_free(&w.table);
    kl_buf_free(&w.labels);
    return rc;
}

kl_code kl_cache_write_records(const char *path, const kl_input *input, const kl_data_options *options,
                               const kl_columns *columns, kl_label_use labels, kl_cache *cache,
                               kl_error *err) {
    kl_buf index = {0};
    kl_code rc = write_records(path, NULL, input, options, columns, labels, cache, &index, err);
    kl_buf_free(&index);
    return rc;
}

kl_code kl_cache_index_records(const kl_record_source *source, const kl_input *input,
                               const kl_data_options *options, const kl_columns *columns, kl_label_use labels,
                               kl_cache *cache, kl_buf *index, kl_error *err) {
    return write_records(NULL, source, input, options, columns, labels, cache, index, err);
}

static bool read_chunks(kl_cache *cache, kl_text table, kl_reader labels, uint64_t size) {
    uint64_t offset = 0;
    for (kl_reader reader = kl_text_reader(table); reader.left && !reader.failed;) {
        kl_cache_chunk chunk = {.offset = offset, .hash = kl_read_u64(&reader)};
        chunk.size = kl_read_u32(&reader);
        chunk.records = kl_read_u32(&reader);
        chunk.label = kl_read_u64(&labels);
        offset += chunk.size;
        if (!kl_list_push(&cache->chunks, chunk)) return false;
    }
    cache->fingerprint = kl_hash(table.at, table.size, 0);
    return offset == size && !labels.failed;
}

static bool read_columns(kl_cache *cache, kl_text text) {
    kl_write_bytes(&cache->columns_json, text.at, text.size);
    kl_write_u8(&cache->columns_json, '\0');
    json_t *json = json_loadb(text.at, text.size, 0, NULL);
    kl_error damaged;
    bool ok = !kl_columns_from_json(json, &cache->index_build.columns, &damaged);
    json_decref(json);
    return ok && !cache->columns_json.failed;
}

static void close_records(kl_cache *cache) {
    if (cache->fd >= 0) close(cache->fd);
    cache->fd = -1;
    free(cache->chunks.at);
    memset(&cache->chunks, 0, sizeof cache->chunks);
    free(cache->segments.at);
    cache->segments = (kl_segments){0};
    kl_columns_free(&cache->index_build.columns);
    kl_buf_free(&cache->columns_json);
}

/* `size` is that of the chunks. */
static bool decode_index(kl_cache *cache, const kl_buf *index, uint64_t size) {
    kl_reader reader = kl_unseal(index);
    if (reader.failed || kl_hash(reader.at, reader.left, 0) != cache->content) return false;
    kl_text table = kl_read_sized(&reader), labels = kl_read_sized(&reader), columns = kl_read_sized(&reader);
    return !reader.failed && read_chunks(cache, table, kl_text_reader(labels), size) &&
           read_columns(cache, columns);
}

void kl_cache_encode_segmented(const kl_segments *segments, const kl_buf *index, kl_buf *out) {
    kl_segments_encode(segments, 0, out);
    kl_write_bytes(out, index->data, index->size);
}

/* A segment's name is checked only by the chunks that are read from it. */
bool kl_cache_decode_segmented(const kl_buf *bytes, kl_cache *cache) {
    close_records(cache);
    kl_reader reader = {.at = bytes->data, .left = bytes->size};
    bool ok =
        kl_segments_decode(&reader, &cache->segments) &&
        decode_index(cache, &(kl_buf){.data = bytes->data + bytes->size - reader.left, .size = reader.left},
                     kl_segments_bytes(&cache->segments));
    if (!ok) close_records(cache);
    return ok;
}

bool kl_cache_load_records(kl_cache *cache) {
    cache->fd = open(cache->path.text, O_RDONLY | O_CLOEXEC);
    if (cache->fd < 0) return false;
    flock(cache->fd, LOCK_SH | LOCK_NB); /* Where there are no locks, nobody can take one to delete it. */
    kl_buf index = {0};
    off_t at = read_index(cache->fd, &index);
    bool ok = at >= 0 && decode_index(cache, &index, (uint64_t)at);
    kl_buf_free(&index);
    if (!ok) close_records(cache);
    return ok;
}

void kl_cache_close(kl_cache *cache) {
    close_records(cache);
    kl_index_build_free(&cache->index_build);
    *cache = (kl_cache){.fd = -1};
}

/* ---- Source notes ---- */

static void write_names(kl_buf *out, const kl_strings *names) {
    kl_write_u64(out, names->count);
    for (size_t i = 0; i < names->count; i++) kl_write_sized(out, names->at[i], strlen(names->at[i]));
}

static bool read_names(kl_reader *reader, kl_strings *names) {
    for (uint64_t count = kl_read_u64(reader); count; count--) {
        kl_text name = kl_read_sized(reader);
        if (reader->failed || !kl_strings_add(names, kl_path_of("%.*s", (int)name.size, name.at).text))
            return false;
    }
    return true;
}

void kl_cache_encode_note(const kl_cache *cache, const kl_input *input, kl_buf *note) {
    const kl_index_build *built = &cache->index_build;
    kl_write_u64(note, cache->content);
    kl_write_u64(note, cache->stamp);
    kl_write_u64(note, built->skipped);
    kl_write_sized(note, built->how.data, built->how.size);
    kl_write_sized(note, built->remarks.data, built->remarks.size);
    write_names(note, &input->files);
    write_names(note, &input->label_files);
    kl_write_bytes(note, built->file_records.at, built->file_records.count * sizeof(uint64_t));
    kl_seal(note);
}

kl_code kl_cache_write_note(const char *path, const kl_cache *cache, const kl_input *input, kl_error *err) {
    kl_buf note = {0};
    kl_cache_encode_note(cache, input, &note);
    kl_code rc = note.failed ? kl_fail_memory(err) : kl_fs_write(path, note.data, note.size, false, err);
    kl_buf_free(&note);
    return rc;
}

bool kl_cache_decode_note(const kl_buf *note, kl_cache *cache, kl_input *input) {
    kl_reader reader = kl_unseal(note);
    kl_index_build *built = &cache->index_build;
    cache->content = kl_read_u64(&reader);
    cache->stamp = kl_read_u64(&reader);
    built->skipped = kl_read_u64(&reader);
    kl_text how = kl_read_sized(&reader), remarks = kl_read_sized(&reader);
    if (reader.failed || !read_names(&reader, &input->files) || !read_names(&reader, &input->label_files))
        return false;
    kl_write_bytes(&built->how, how.at, how.size);
    kl_write_bytes(&built->remarks, remarks.at, remarks.size);
    for (size_t i = 0; i < input->files.count; i++)
        if (!kl_list_push(&built->file_records, kl_read_u64(&reader))) return false;
    return input->files.count && !reader.failed && !built->how.failed && !built->remarks.failed;
}

kl_code kl_cache_load_note(const char *path, kl_cache *cache, kl_input *input, kl_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "open %s", path);
    kl_buf note = {0};
    bool ok = read_index(fd, &note) == 0 && kl_cache_decode_note(&note, cache, input);
    close(fd);
    kl_buf_free(&note);
    return ok ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "%s is damaged", path);
}
