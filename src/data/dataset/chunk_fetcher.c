#include "data/dataset/chunk_fetcher.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/system_info.h"

#define LIMIT_VARIABLE "KILTER_DATA_CACHE_MB"

/* Chunks that the file has no room for wait in memory. The next window of every lane must fit there. */
enum { MOST_REQUESTS = 32, USUAL_LIMIT_MB = 2048, MOST_WAITING_BYTES = 128 << 20 };

typedef enum { ABSENT, QUEUED, REQUESTED, WAITING, ON_DISK } chunk_state;

typedef struct {
    const kl_chunk_fetcher *fetcher; /* It is NULL while the request is unused. */
    size_t chunk;
    int64_t place;  /* Where the chunk is to go in the file, or -1. */
    uint8_t *bytes; /* They are set if the chunk did not go there. */
    kl_buf stream;
    kl_future future;
} chunk_request;

typedef struct {
    size_t chunk;
    uint8_t *bytes;
} waiting_chunk;

struct kl_chunk_fetcher {
    const kl_cache *cache;
    kl_storage storage;
    atomic_bool closing;
    pid_t pid;
    int fd;
    uint64_t file_bytes, limit_bytes, waiting_bytes;
    uint8_t *states;  /* [chunks] */
    uint64_t *places; /* [chunks] */
    KL_LIST(size_t) queue;
    size_t queue_start, requested;
    KL_LIST(waiting_chunk) waiting; /* The oldest comes first. */
    chunk_request requests[MOST_REQUESTS];
};

/* Without a file, the chunks are fetched again in each epoch. Several workers may share the disk, so each
 * takes only a part of what is free. */
static void open_file(kl_chunk_fetcher *f) {
    const char *folder = kl_environment("TMPDIR");
    kl_path path = kl_path_of("%s/kilter-chunks-XXXXXX", folder ? folder : "/tmp");
    struct statvfs disk;
    if (f->limit_bytes && (f->fd = mkostemp(path.text, O_CLOEXEC)) >= 0) unlink(path.text);
    uint64_t free_bytes = f->fd < 0 || fstatvfs(f->fd, &disk) ? 0 : (uint64_t)disk.f_bavail * disk.f_frsize;
    f->limit_bytes = KL_MIN(f->limit_bytes, free_bytes / 8);
}

kl_code kl_chunk_fetcher_open(const kl_cache *cache, kl_chunk_fetcher **out, kl_error *err) {
    *out = NULL;
    const char *given = kl_environment(LIMIT_VARIABLE);
    uint64_t limit_mb = USUAL_LIMIT_MB;
    if (given && !kl_number_read_u64(kl_text_of(given), &limit_mb))
        return kl_fail(err, KL_EINVAL, 0, LIMIT_VARIABLE ": '%s' is not a whole number of megabytes", given);
    kl_chunk_fetcher *f = calloc(1, sizeof *f);
    if (!f) return kl_fail_memory(err);
    f->cache = cache;
    f->storage = cache->bucket;
    f->storage.cancel = &f->closing;
    f->pid = getpid();
    f->fd = -1;
    f->limit_bytes = KL_MIN(limit_mb, UINT64_MAX >> 20) << 20;
    f->states = calloc(cache->chunks.count + 1, sizeof *f->states);
    f->places = calloc(cache->chunks.count + 1, sizeof *f->places);
    if (!f->states || !f->places) {
        kl_chunk_fetcher_close(f);
        return kl_fail_memory(err);
    }
    open_file(f);
    *out = f;
    return KL_OK;
}

/* A forked child has none of its parent's threads, and must not write to the file that they share. */
static void notice_fork(kl_chunk_fetcher *f) {
    if (f->pid == getpid()) return;
    f->pid = getpid();
    f->limit_bytes = f->requested = 0;
    for (chunk_request *r = f->requests; r < f->requests + MOST_REQUESTS; r++) {
        if (r->fetcher) f->states[r->chunk] = ABSENT;
        *r = (chunk_request){0};
    }
}

void kl_chunk_fetcher_close(kl_chunk_fetcher *f) {
    if (!f) return;
    notice_fork(f);
    f->closing = true;
    for (chunk_request *r = f->requests; r < f->requests + MOST_REQUESTS; r++) {
        kl_future_wait(&r->future, NULL);
        free(r->bytes);
        kl_buf_free(&r->stream);
    }
    for (size_t i = 0; i < f->waiting.count; i++) free(f->waiting.at[i].bytes);
    if (f->fd >= 0) close(f->fd);
    free(f->waiting.at);
    free(f->queue.at);
    free(f->states);
    free(f->places);
    free(f);
}

/* Moves the sizes from before the records to the chunk's table of ends. Returns whether that is the chunk. */
static bool lay_out(const kl_cache_chunk *chunk, const kl_buf *stream, uint8_t *out) {
    if (chunk->records > chunk->size / 4) return false;
    kl_reader in = {.at = stream->data, .left = stream->size};
    uint32_t end = 0, table = chunk->size - 4 * chunk->records;
    for (uint32_t i = 0; i < chunk->records; i++) {
        kl_text record = kl_read_text(&in, kl_read_u32(&in));
        if (in.failed || record.size > table - end) return false;
        memcpy(out + end, record.at, record.size);
        end += (uint32_t)record.size;
        memcpy(out + table + 4 * (size_t)i, &end, 4);
    }
    return end == table && kl_hash(out, chunk->size, 0) == chunk->hash;
}

static kl_code fetch(void *context, kl_error *err) {
    chunk_request *r = context;
    const kl_chunk_fetcher *f = r->fetcher;
    const kl_cache_chunk *chunk = &f->cache->chunks.at[r->chunk];
    kl_storage storage = f->storage;
    r->stream.size = 0;
    if (kl_segments_fetch(&storage, &f->cache->segments, chunk->offset, chunk->size, &r->stream, err))
        return err->code;
    uint8_t *bytes = malloc(chunk->size);
    if (!bytes) return kl_fail_memory(err);
    bool sound = lay_out(chunk, &r->stream, bytes);
    if (sound && (r->place < 0 || pwrite(f->fd, bytes, chunk->size, r->place) != (ssize_t)chunk->size))
        r->bytes = bytes;
    else
        free(bytes);
    if (sound) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "chunk %zu of %s is damaged", r->chunk, f->cache->path.text);
}

static void start(kl_chunk_fetcher *f, chunk_request *r, size_t chunk) {
    uint32_t size = f->cache->chunks.at[chunk].size;
    bool fits = f->file_bytes + size <= f->limit_bytes;
    *r = (chunk_request){f, chunk, fits ? (int64_t)f->file_bytes : -1, .stream = r->stream};
    if (fits) f->file_bytes += size;
    f->states[chunk] = REQUESTED;
    f->requested++;
    kl_future_start(&r->future, fetch, r);
}

static uint8_t *stop_waiting(kl_chunk_fetcher *f, size_t index) {
    waiting_chunk taken = f->waiting.at[index];
    kl_list_remove(&f->waiting, index);
    f->waiting_bytes -= f->cache->chunks.at[taken.chunk].size;
    f->states[taken.chunk] = ABSENT;
    return taken.bytes;
}

/* A chunk that failed counts as queued, though it is in no queue. So it is asked for again only when it is
 * needed, which reports the failure. */
static kl_code finish(kl_chunk_fetcher *f, chunk_request *r, kl_error *err) {
    kl_code rc = kl_future_wait(&r->future, err);
    r->fetcher = NULL;
    f->requested--;
    f->states[r->chunk] = rc ? QUEUED : r->bytes ? WAITING : ON_DISK;
    f->places[r->chunk] = (uint64_t)r->place;
    if (!r->bytes) return rc;
    if (r->place >= 0) f->limit_bytes = 0; /* The disk is full. */
    while (f->waiting_bytes > MOST_WAITING_BYTES) free(stop_waiting(f, 0));
    if (kl_list_push(&f->waiting, (waiting_chunk){r->chunk, r->bytes})) {
        f->waiting_bytes += f->cache->chunks.at[r->chunk].size;
    } else {
        free(r->bytes);
        f->states[r->chunk] = ABSENT;
        if (err) rc = kl_fail_memory(err);
    }
    r->bytes = NULL;
    return rc;
}

void kl_chunk_fetcher_expect(kl_chunk_fetcher *f, size_t chunk) {
    if (f->states[chunk] == ABSENT && kl_list_push(&f->queue, chunk)) f->states[chunk] = QUEUED;
}

/* The first request is kept for a chunk that is needed at once. */
void kl_chunk_fetcher_advance(kl_chunk_fetcher *f) {
    if (!f->requested && !f->queue.count) return;
    notice_fork(f);
    for (chunk_request *r = f->requests + 1; r < f->requests + MOST_REQUESTS; r++) {
        if (r->fetcher && kl_future_is_done(&r->future)) finish(f, r, NULL);
        while (!r->fetcher && f->queue_start < f->queue.count) {
            size_t chunk = f->queue.at[f->queue_start++];
            if (f->states[chunk] == QUEUED) start(f, r, chunk);
        }
    }
    if (f->queue_start == f->queue.count) f->queue_start = f->queue.count = 0;
}

void kl_chunk_fetcher_pause(kl_chunk_fetcher *f) {
    for (chunk_request *r = f->requests; r < f->requests + MOST_REQUESTS; r++)
        if (r->fetcher) finish(f, r, NULL);
}

/* Returns NULL, and forgets the copy, if it cannot be read. */
static uint8_t *read_copy(kl_chunk_fetcher *f, size_t index) {
    const kl_cache_chunk *chunk = &f->cache->chunks.at[index];
    uint8_t *bytes = malloc(chunk->size);
    if (bytes && pread(f->fd, bytes, chunk->size, (off_t)f->places[index]) == (ssize_t)chunk->size &&
        kl_hash(bytes, chunk->size, 0) == chunk->hash)
        return bytes;
    free(bytes);
    f->states[index] = ABSENT;
    f->limit_bytes = 0;
    return NULL;
}

kl_code kl_chunk_fetcher_take(kl_chunk_fetcher *f, size_t chunk, uint8_t **bytes, kl_error *err) {
    notice_fork(f);
    for (;;) {
        for (size_t i = 0; f->states[chunk] == WAITING; i++) {
            if (f->waiting.at[i].chunk != chunk) continue;
            *bytes = stop_waiting(f, i);
            return KL_OK;
        }
        if (f->states[chunk] == ON_DISK && (*bytes = read_copy(f, chunk))) return KL_OK;
        chunk_request *r = f->requests;
        if (f->states[chunk] != REQUESTED) start(f, r, chunk);
        while (!r->fetcher || r->chunk != chunk) r++;
        if (finish(f, r, err)) return err->code;
        kl_chunk_fetcher_advance(f);
    }
}
