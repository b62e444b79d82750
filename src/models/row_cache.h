/* row_cache.h: remembers the table rows that one thread has looked up lately. A few keys make up most of any
 * real data, and finding one in the file's sorted keys takes several reads of memory. */
#ifndef KL_MODELS_ROW_CACHE_H
#define KL_MODELS_ROW_CACHE_H

#include "base/util.h"
#include "kilter/model.h"
#include "params/table_memory.h"

/* Zeroed is empty. It serves one table only. */
typedef struct {
    size_t slot_count; /* It is a power of two, and a key's low bits choose its slot. */
    kl_region slots;   /* Each has the bytes of a key and then its row, so one read of memory gives both. */
    kl_budget budget;  /* It has no limit. */
    KL_LIST(float) missed_rows;
} kl_row_cache;

/* As kl_model_lookup. */
kl_code kl_row_cache_lookup(kl_row_cache *cache, const kl_model *model, const char *table, uint32_t width,
                            const uint64_t *keys, size_t count, float *rows, kl_error *err);
void kl_row_cache_free(kl_row_cache *cache);

#endif
