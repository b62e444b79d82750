/* chunk_fetcher.h: brings chunks from a bucket, ahead of need. It keeps those that it has fetched in a local
 * file, which has no name and a bounded size. Once that is full nothing is evicted: every epoch reads the
 * chunks in a new order, so one is worth as much as another. One thread at a time may use a fetcher. */
#ifndef KL_DATA_DATASET_CHUNK_FETCHER_H
#define KL_DATA_DATASET_CHUNK_FETCHER_H

#include "data/dataset/cache_file.h"

typedef struct kl_chunk_fetcher kl_chunk_fetcher;

/* Borrows the cache. The caller owns *out, which is NULL on failure. */
kl_code kl_chunk_fetcher_open(const kl_cache *cache, kl_chunk_fetcher **out, kl_error *err);
void kl_chunk_fetcher_close(kl_chunk_fetcher *fetcher); /* accepts NULL */

/* Says that a chunk will soon be needed. Saying so again is cheap. */
void kl_chunk_fetcher_expect(kl_chunk_fetcher *fetcher, size_t chunk);
/* Starts the requests for which there is room now, without waiting. */
void kl_chunk_fetcher_advance(kl_chunk_fetcher *fetcher);
/* Waits for the requests under way. The cache may then change until the next call. */
void kl_chunk_fetcher_pause(kl_chunk_fetcher *fetcher);
/* The caller owns *bytes, which are laid out as in a file of records. KL_ECORRUPT if the chunk is damaged. */
kl_code kl_chunk_fetcher_take(kl_chunk_fetcher *fetcher, size_t chunk, uint8_t **bytes, kl_error *err);

#endif
