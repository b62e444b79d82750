/* key_sort.h: sorts 64-bit numbers, in linear time if they spread evenly over their range, as hashes do. */
#ifndef KL_PARAMS_KEY_SORT_H
#define KL_PARAMS_KEY_SORT_H

#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

/* Start with it zeroed. Its memory is reused from call to call. */
typedef struct {
    KL_LIST(uint64_t) places, spare;
    KL_LIST(size_t) starts;
} kl_sorter;

/* Sets sorter->places to the indices of the values, from the least to the greatest. */
kl_code kl_sort(kl_sorter *sorter, const uint64_t *values, size_t count, kl_error *err);
void kl_sorter_free(kl_sorter *sorter);

#endif
