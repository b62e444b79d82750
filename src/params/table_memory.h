/* table_memory.h: the memory of embedding tables, counted against a budget. */
#ifndef KL_PARAMS_TABLE_MEMORY_H
#define KL_PARAMS_TABLE_MEMORY_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* All the tables of a server share a budget, from any thread. A table that would pass the limit fails with
 * KL_ENOMEM. A limit of 0 means none. */
typedef struct {
    _Atomic uint64_t used_bytes;
    uint64_t limit_bytes;
} kl_budget;

kl_code kl_budget_take(kl_budget *budget, size_t bytes, kl_error *err);
void kl_budget_give(kl_budget *budget, size_t bytes);

/* An array that starts on a cache line. A large one grows by remapping its pages, so that growth can come in
 * small steps and never needs room for two copies. Zeroed is empty. */
typedef struct {
    uint8_t *data;
    size_t size_bytes;
    size_t huge_bytes; /* This much has been moved to huge pages. */
} kl_region;

/* Grows it to at least `size_bytes`, which may move it. New bytes are 0. A failure leaves it unchanged. */
kl_code kl_region_reserve(kl_region *region, size_t size_bytes, kl_budget *budget, kl_error *err);
void kl_region_free(kl_region *region, kl_budget *budget);

#endif
