/* chunk_cache.h: a cache's chunks, in memory while they are in use. Each is copied from the file and then
 * checked. A mapping would show later damage to the file, after the check. */
#ifndef KL_DATA_DATASET_CHUNK_CACHE_H
#define KL_DATA_DATASET_CHUNK_CACHE_H

#include "data/dataset/shuffle.h"

typedef struct {
    uint8_t *bytes; /* NULL unless it is loaded */
    uint64_t used;  /* when it was last read */
} kl_loaded_chunk;

typedef struct {
    const kl_cache *cache;
    size_t fixed_bytes;       /* of a record with no entries */
    kl_loaded_chunk *entries; /* for each chunk */
    KL_LIST(size_t) loaded;
    uint64_t clock, bytes;
    uint64_t budget_bytes; /* beyond it, the chunks that were used longest ago are let go */
} kl_chunk_cache;

/* False if out of memory. The caller frees *out either way, before closing the cache. */
bool kl_chunk_cache_make(const kl_cache *cache, size_t fixed_bytes, kl_chunk_cache *out);
void kl_chunk_cache_free(kl_chunk_cache *chunk_cache);
/* Starts to load a record that will be asked for soon. */
void kl_chunk_cache_prefetch(const kl_chunk_cache *chunk_cache, kl_record_position position);
/* Borrows a record until the next call. KL_ECORRUPT if its chunk is damaged. */
kl_code kl_chunk_cache_get(kl_chunk_cache *chunk_cache, kl_record_position position, kl_text *record,
                           kl_error *err);

#endif
