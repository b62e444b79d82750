#include "data/dataset/chunk_cache.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static void drop(kl_chunk_cache *c, size_t place) {
    size_t index = c->loaded.at[place];
    free(c->entries[index].bytes);
    c->entries[index].bytes = NULL;
    c->bytes -= c->cache->chunks.at[index].size;
    c->loaded.at[place] = c->loaded.at[--c->loaded.count];
}

static void make_room(kl_chunk_cache *c, size_t size) {
    while (c->loaded.count && c->bytes + size > c->budget_bytes) {
        size_t oldest = 0;
        for (size_t i = 1; i < c->loaded.count; i++)
            if (c->entries[c->loaded.at[i]].used < c->entries[c->loaded.at[oldest]].used) oldest = i;
        drop(c, oldest);
    }
}

/* A read error, as after another host has replaced the file, is reported as KL_ECORRUPT so that the caller
 * repairs the cache. */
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

static kl_code load(kl_chunk_cache *c, size_t index, kl_error *err) {
    const kl_cache_chunk *chunk = &c->cache->chunks.at[index];
    make_room(c, chunk->size);
    if (!kl_list_reserve(&c->loaded, c->loaded.count + 1)) return kl_fail_memory(err);
    uint8_t *bytes = NULL;
    kl_code rc = c->fetcher                      ? kl_chunk_fetcher_take(c->fetcher, index, &bytes, err)
                 : (bytes = malloc(chunk->size)) ? read_chunk(c->cache, chunk, bytes, err)
                                                 : kl_fail_memory(err);
    if (rc) {
        free(bytes);
        return rc;
    }
    c->entries[index].bytes = bytes;
    c->bytes += chunk->size;
    c->loaded.at[c->loaded.count++] = index;
    return KL_OK;
}

static kl_text record_at(const kl_chunk_cache *c, kl_record_position position) {
    const kl_cache_chunk *chunk = &c->cache->chunks.at[position.chunk];
    const char *bytes = (const char *)c->entries[position.chunk].bytes;
    if (chunk->size == chunk->records * (c->fixed_bytes + 4))
        return (kl_text){bytes + position.record * c->fixed_bytes, c->fixed_bytes};
    const char *end_at = bytes + chunk->size - 4 * (size_t)(chunk->records - position.record);
    uint32_t start = 0, end;
    memcpy(&end, end_at, 4);
    if (position.record) memcpy(&start, end_at - 4, 4);
    return (kl_text){bytes + start, end - start};
}

void kl_chunk_cache_prefetch(const kl_chunk_cache *c, kl_record_position position) {
    if (!c->entries[position.chunk].bytes) return;
    kl_text record = record_at(c, position);
    for (size_t at = 0; at < KL_MIN(record.size, 1024); at += 64) __builtin_prefetch(record.at + at);
    __builtin_prefetch(record.at + record.size - 1);
}

kl_code kl_chunk_cache_get(kl_chunk_cache *c, kl_record_position position, kl_text *record, kl_error *err) {
    kl_loaded_chunk *entry = &c->entries[position.chunk];
    if (!entry->bytes && load(c, position.chunk, err)) return err->code;
    entry->used = ++c->clock;
    *record = record_at(c, position);
    return KL_OK;
}

kl_code kl_chunk_cache_make(const kl_cache *cache, size_t fixed_bytes, kl_chunk_cache *out, kl_error *err) {
    *out = (kl_chunk_cache){.cache = cache,
                            .fixed_bytes = fixed_bytes,
                            .entries = calloc(cache->chunks.count + 1, sizeof *out->entries)};
    if (!out->entries) return kl_fail_memory(err);
    return kl_storage_is_remote(&cache->bucket) ? kl_chunk_fetcher_open(cache, &out->fetcher, err) : KL_OK;
}

void kl_chunk_cache_pause(kl_chunk_cache *c) {
    if (c->fetcher) kl_chunk_fetcher_pause(c->fetcher);
}

void kl_chunk_cache_free(kl_chunk_cache *c) {
    while (c->loaded.count) drop(c, 0);
    kl_chunk_fetcher_close(c->fetcher);
    free(c->loaded.at);
    free(c->entries);
    *c = (kl_chunk_cache){0};
}
