/* bucket_cache.h: the cache of cache.h, for a folder that is in a bucket. It has the same notes and pins. In
 * place of a file of records there are segments (segments.h), and an object of that file's name with their
 * list and the index. Processes that open the same data at once share the parsing (shared_parse.h). */
#ifndef KL_DATA_DATASET_BUCKET_CACHE_H
#define KL_DATA_DATASET_BUCKET_CACHE_H

#include "data/dataset/cache.h"

extern const kl_cache_backend kl_bucket_cache;

#endif
