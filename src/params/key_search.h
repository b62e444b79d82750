/* key_search.h: finds keys in a sorted array, with few cache misses if they spread evenly, as hashes do. */
#ifndef KL_PARAMS_KEY_SEARCH_H
#define KL_PARAMS_KEY_SEARCH_H

#include <stddef.h>
#include <stdint.h>

enum { KL_SEARCHES = 64 };

/* For each of at most KL_SEARCHES keys, finds the last index whose value is not above the key, or 0 if there
 * is none. Even if the array is not sorted, the indices lie inside it. */
void kl_search(const uint64_t *sorted, size_t length, const uint64_t *keys, size_t count, size_t *places);

#endif
