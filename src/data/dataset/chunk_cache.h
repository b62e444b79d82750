/* chunk_cache.h: keeps the recently used chunks of a cache file in memory. Each is copied from the file and
 * then verified. They are not mapped, because a mapping would expose damage done to the file after the
 * check. */
#ifndef KL_DATA_DATASET_CHUNK_CACHE_H
#define KL_DATA_DATASET_CHUNK_CACHE_H

#include "data/dataset/chunk_fetcher.h"
#include "data/dataset/shuffle.h"

typedef struct {
    uint8_t *bytes; /* It is NULL unless the chunk is loaded. */
    uint64_t used;  /* The value of the cache's `clock` at its last use. */
} kl_loaded_chunk;

typedef struct {
    const kl_cache *cache;
    kl_chunk_fetcher *fetcher; /* It is NULL unless the cache is in a bucket. */
    size_t fixed_bytes;        /* The size of a record with no sparse entries. */
    kl_loaded_chunk *entries;  /* There is one for each chunk of the file. */
    KL_LIST(size_t) loaded;
    uint64_t clock, bytes;
    uint64_t budget_bytes; /* Above this, the least recently used chunks are evicted. */
} kl_chunk_cache;

/* The caller frees *out, also after a failure, before closing the cache. */
kl_code kl_chunk_cache_make(const kl_cache *cache, size_t fixed_bytes, kl_chunk_cache *out, kl_error *err);
void kl_chunk_cache_free(kl_chunk_cache *chunk_cache);
/* Waits until no chunk is being fetched, so that the cache may be repaired. */
void kl_chunk_cache_pause(kl_chunk_cache *chunk_cache);
/* Prefetches a record into the CPU's cache, if its chunk is loaded. */
void kl_chunk_cache_prefetch(const kl_chunk_cache *chunk_cache, kl_record_position position);
/* Borrows a record until the next call. KL_ECORRUPT if its chunk is damaged. */
kl_code kl_chunk_cache_get(kl_chunk_cache *chunk_cache, kl_record_position position, kl_text *record,
                           kl_error *err);

#endif
