/* shuffle.h: which records are in a slot. A pure function of the chunks' sizes, the job and the position.
 *
 * Data that fits the window is shuffled whole. Otherwise each epoch lays the chunks end to end in a seeded
 * order; each lane of that line is cut into windows, and each window is permuted. */
#ifndef KL_DATA_DATASET_SHUFFLE_H
#define KL_DATA_DATASET_SHUFFLE_H

#include "data/dataset/cache.h"

enum { KL_WINDOW_BYTES = 64 << 20 }; /* of all the lanes together. Models depend on it */

typedef struct {
    size_t chunk;
    uint32_t record; /* in it */
} kl_record_position;

typedef struct {
    const kl_cache_chunk *chunks;
    size_t count;
    uint64_t bytes, window_bytes;
    uint64_t *starts; /* [count + 1]: the first record of each chunk */
    /* The line of the epoch that was last asked for: its chunks, and where each starts in it. */
    size_t *epoch_chunks;
    uint64_t *epoch_starts, epoch_seed;
    bool ordered;
} kl_shuffle;

/* Borrows the chunks. False if out of memory. The caller frees *out either way. */
bool kl_shuffle_make(const kl_cache_chunk *chunks, size_t count, uint64_t window_bytes, kl_shuffle *out);
void kl_shuffle_free(kl_shuffle *order);
/* The bytes of one lane's window. */
uint64_t kl_shuffle_lane_bytes(const kl_shuffle *order, uint32_t slots);
/* The input-order indices of a slot's records, as many as kl_sampler_place counts. */
void kl_shuffle_records(kl_shuffle *order, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                        uint64_t *indices);
kl_record_position kl_shuffle_find(const kl_shuffle *order, uint64_t index);

#endif
