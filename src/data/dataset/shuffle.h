/* shuffle.h: which records are in a slot. It is a pure function of the chunks' sizes, the job and the step.
 *
 * Data that fits in the window is shuffled whole. Larger data is shuffled in two levels, so that few chunks
 * are in memory at once. Each epoch puts the chunks in a seeded order, and the sampler gives each slot a
 * contiguous lane of that order. The lane is cut into windows, and the records of each window are
 * permuted. */
#ifndef KL_DATA_DATASET_SHUFFLE_H
#define KL_DATA_DATASET_SHUFFLE_H

#include "data/dataset/cache.h"

enum { KL_WINDOW_BYTES = 64 << 20 }; /* All the lanes share this. Changing it changes trained models. */

typedef struct {
    size_t chunk;
    uint32_t record; /* Its index within the chunk. */
} kl_record_position;

typedef struct {
    const kl_cache_chunk *chunks;
    size_t count;
    uint64_t bytes, window_bytes;
    uint64_t *starts; /* [count + 1]: the first record of each chunk */
    /* The order of the chunks in the epoch that was last asked for, and the first record of each in that
     * order. */
    size_t *epoch_chunks;
    uint64_t *epoch_starts, epoch_seed;
    bool ordered;
} kl_shuffle;

/* Borrows the chunks. False if out of memory. The caller frees *out either way. */
bool kl_shuffle_make(const kl_cache_chunk *chunks, size_t count, uint64_t window_bytes, kl_shuffle *out);
void kl_shuffle_free(kl_shuffle *order);
/* Returns the size of one lane's window. */
uint64_t kl_shuffle_lane_bytes(const kl_shuffle *order, uint32_t slots);
/* Writes the indices, in the input, of a slot's records. There are as many as kl_sampler_place counts. */
void kl_shuffle_records(kl_shuffle *order, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                        uint64_t *indices);
kl_record_position kl_shuffle_find(const kl_shuffle *order, uint64_t index);

#endif
