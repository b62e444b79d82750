#include "params/table_memory.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/util.h"

/* These came with Linux 5.14 and 6.1. Older kernels refuse them, which costs only time. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Regions below MAPPED_BYTES are on the heap: a process may have only so many mappings. */
enum { LINE_BYTES = 64, MAPPED_BYTES = 64 << 10, HUGE_BYTES = 2 << 20 };

kl_code kl_budget_take(kl_budget *budget, size_t bytes, kl_error *err) {
    uint64_t used = budget->used_bytes;
    do {
        if (budget->limit_bytes && used + bytes > budget->limit_bytes)
            return kl_fail(err, KL_ENOMEM, 0,
                           "the embedding tables need more than this server's memory budget of %.1f MiB",
                           (double)budget->limit_bytes / (1 << 20));
    } while (!atomic_compare_exchange_weak(&budget->used_bytes, &used, used + bytes));
    return KL_OK;
}

void kl_budget_give(kl_budget *budget, size_t bytes) { budget->used_bytes -= bytes; }

static size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

static void release(const kl_region *region) {
    if (region->size_bytes < MAPPED_BYTES)
        free(region->data);
    else
        munmap(region->data, region->size_bytes);
}

/* A large mapping is aligned to a huge page, so that huge pages stay whole when it is remapped. */
static uint8_t *map(size_t size_bytes) {
    size_t spare = size_bytes >= HUGE_BYTES ? HUGE_BYTES : 0;
    uint8_t *start =
        mmap(NULL, size_bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    size_t before = spare ? -(uintptr_t)start % HUGE_BYTES : 0;
    if (before) munmap(start, before);
    if (spare) munmap(start + before + size_bytes, spare - before);
    madvise(start + before, size_bytes, MADV_HUGEPAGE);
    return start + before;
}

static uint8_t *grow_by_copy(const kl_region *region, size_t size_bytes) {
    uint8_t *data = size_bytes < MAPPED_BYTES ? aligned_alloc(LINE_BYTES, size_bytes) : map(size_bytes);
    if (!data) return NULL;
    if (size_bytes < MAPPED_BYTES) memset(data, 0, size_bytes);
    if (region->data) memcpy(data, region->data, region->size_bytes);
    release(region);
    return data;
}

static uint8_t *grow_by_remap(const kl_region *region, size_t size_bytes) {
    uint8_t *data = map(size_bytes);
    if (!data) return NULL;
    if (mremap(region->data, region->size_bytes, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data) ==
        MAP_FAILED) {
        munmap(data, size_bytes);
        return NULL;
    }
    return data;
}

/* A region that grew in small steps lies on small pages. Collapsing all but its last `lag_bytes` into huge
 * pages makes lookups a third quicker. */
static void join_pages(kl_region *region, size_t lag_bytes) {
    if (region->size_bytes < region->huge_bytes + HUGE_BYTES + lag_bytes) return;
    size_t end = (region->size_bytes - lag_bytes) / HUGE_BYTES * HUGE_BYTES;
    madvise(region->data + region->huge_bytes, end - region->huge_bytes, MADV_COLLAPSE);
    region->huge_bytes = end;
}

kl_code kl_region_reserve(kl_region *region, size_t size_bytes, kl_budget *budget, kl_error *err) {
    size_t old = region->size_bytes;
    if (size_bytes <= old) return KL_OK;
    /* Shards fill at one pace. Without some jitter, they would all grow and collapse pages in the same step.
     */
    uint64_t chance = kl_mix(budget->used_bytes);
    size_t more = old < MAPPED_BYTES ? old / 8 : old / (24 + (chance >> 59));
    size_bytes = round_up(KL_MAX(size_bytes, old + more), LINE_BYTES);
    if (size_bytes >= MAPPED_BYTES) size_bytes = round_up(size_bytes, (size_t)getpagesize());
    if (kl_budget_take(budget, size_bytes - old, err)) return err->code;
    uint8_t *data = old < MAPPED_BYTES ? grow_by_copy(region, size_bytes) : grow_by_remap(region, size_bytes);
    if (!data) {
        kl_budget_give(budget, size_bytes - old);
        return kl_fail_memory(err);
    }
    region->data = data;
    region->size_bytes = size_bytes;
    /* Populating the new pages in one call is cheaper than a fault for each. */
    size_t fresh = old < MAPPED_BYTES ? 0 : old;
    if (size_bytes >= MAPPED_BYTES) madvise(data + fresh, size_bytes - fresh, MADV_POPULATE_WRITE);
    if (old) join_pages(region, chance % HUGE_BYTES);
    return KL_OK;
}

void kl_region_free(kl_region *region, kl_budget *budget) {
    release(region);
    kl_budget_give(budget, region->size_bytes);
    *region = (kl_region){0};
}
