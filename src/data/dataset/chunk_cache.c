#include "data/dataset/chunk_cache.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static void drop(kl_chunk_cache *v, size_t place) {
    size_t index = v->loaded.at[place];
    free(v->chunk_cache[index].bytes);
    v->chunk_cache[index].bytes = NULL;
    v->bytes -= v->cache->chunks.at[index].size;
    v->loaded.at[place] = v->loaded.at[--v->loaded.count];
}

static void make_room(kl_chunk_cache *v, size_t size) {
    while (v->loaded.count && v->bytes + size > v->budget_bytes) {
        size_t oldest = 0;
        for (size_t i = 1; i < v->loaded.count; i++)
            if (v->chunk_cache[v->loaded.at[i]].used < v->chunk_cache[v->loaded.at[oldest]].used) oldest = i;
        drop(v, oldest);
    }
}

/* A file that cannot be read, as after another host has replaced it, is mended like a damaged one. */
static kl_code read_chunk(const kl_cache *cache, const kl_cache_chunk *chunk, uint8_t *bytes, kl_error *err) {
    for (size_t done = 0; done < chunk->size;) {
        ssize_t got = pread(cache->fd, bytes + done, chunk->size - done, (off_t)(chunk->offset + done));
        if (got == 0) return kl_fail(err, KL_ECORRUPT, 0, "%s is cut short", cache->path.text);
        if (got < 0 && errno != EINTR) return kl_fail(err, KL_ECORRUPT, errno, "read %s", cache->path.text);
        if (got > 0) done += (size_t)got;
    }
    if (kl_hash(bytes, chunk->size, 0) == chunk->hash) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged at offset %llu", cache->path.text,
                   (unsigned long long)chunk->offset);
}

static kl_code load(kl_chunk_cache *v, size_t index, kl_error *err) {
    const kl_cache_chunk *chunk = &v->cache->chunks.at[index];
    make_room(v, chunk->size);
    uint8_t *bytes = kl_list_reserve(&v->loaded, v->loaded.count + 1) ? malloc(chunk->size) : NULL;
    if (!bytes) return kl_fail_memory(err);
    if (read_chunk(v->cache, chunk, bytes, err)) {
        free(bytes);
        return err->code;
    }
    v->chunk_cache[index].bytes = bytes;
    v->bytes += chunk->size;
    v->loaded.at[v->loaded.count++] = index;
    return KL_OK;
}

static kl_text record_at(const kl_chunk_cache *v, kl_record_position spot) {
    const kl_cache_chunk *chunk = &v->cache->chunks.at[spot.chunk];
    const char *bytes = (const char *)v->chunk_cache[spot.chunk].bytes;
    if (chunk->size == chunk->records * (v->fixed_bytes + 4))
        return (kl_text){bytes + spot.record * v->fixed_bytes, v->fixed_bytes};
    const char *end_at = bytes + chunk->size - 4 * (size_t)(chunk->records - spot.record);
    uint32_t start = 0, end;
    memcpy(&end, end_at, 4);
    if (spot.record) memcpy(&start, end_at - 4, 4);
    return (kl_text){bytes + start, end - start};
}

void kl_chunk_cache_prefetch(const kl_chunk_cache *v, kl_record_position spot) {
    if (!v->chunk_cache[spot.chunk].bytes) return;
    kl_text record = record_at(v, spot);
    for (size_t at = 0; at < KL_MIN(record.size, 1024); at += 64) __builtin_prefetch(record.at + at);
    __builtin_prefetch(record.at + record.size - 1);
}

kl_code kl_chunk_cache_get(kl_chunk_cache *v, kl_record_position spot, kl_text *record, kl_error *err) {
    kl_mapped_chunk *view = &v->chunk_cache[spot.chunk];
    if (!view->bytes && load(v, spot.chunk, err)) return err->code;
    view->used = ++v->clock;
    *record = record_at(v, spot);
    return KL_OK;
}

bool kl_chunk_cache_make(const kl_cache *cache, size_t fixed_bytes, kl_chunk_cache *out) {
    *out = (kl_chunk_cache){.cache = cache,
                            .fixed_bytes = fixed_bytes,
                            .chunk_cache = calloc(cache->chunks.count + 1, sizeof *out->chunk_cache)};
    return out->chunk_cache;
}

void kl_chunk_cache_free(kl_chunk_cache *v) {
    while (v->loaded.count) drop(v, 0);
    free(v->loaded.at);
    free(v->chunk_cache);
    *v = (kl_chunk_cache){0};
}
