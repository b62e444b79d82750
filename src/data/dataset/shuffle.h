/* shuffle.h: which records are in a slot. It is a pure function of the chunks' sizes, the job and the step.
 *
 * Data that fits in the window is shuffled whole. Larger data is shuffled in two levels, so that few chunks
 * are in memory at once. Each epoch puts the chunks in a seeded order, and the sampler gives each slot a
 * contiguous lane of that order. The lane is cut into windows, and the records of each window are
 * permuted.
 *
 * In files that are sorted by label, a rare class fills a few chunks and would come in bursts, between which
 * a model forgets it. So chunks form strata by their labels, and every window has its share of each. */
#ifndef KL_DATA_DATASET_SHUFFLE_H
#define KL_DATA_DATASET_SHUFFLE_H

#include "data/dataset/cache.h"
#include "data/dataset/holdout.h"
#include "job/sampler.h"

enum { KL_WINDOW_BYTES = 64 << 20 }; /* All the lanes share this. Changing it changes trained models. */
enum { KL_MAX_STRATA = 8 };

typedef struct {
    size_t chunk;
    uint32_t record; /* Its index within the chunk. */
} kl_record_position;

typedef struct {
    const kl_cache_chunk *chunks;
    size_t count;
    uint64_t bytes, window_bytes;
    uint64_t *starts; /* [count + 1]: the first record of each chunk */
    kl_holdout holdout;
    uint64_t *kept_starts; /* [count + 1]: the same, counting only the records that are kept for training */
    uint8_t *strata;       /* [count]: the stratum of each chunk */
    uint32_t stratum_count;
    uint64_t stratum_records[KL_MAX_STRATA];
    /* The order of the chunks in the epoch that was last asked for, stratum after stratum, and the first kept
     * record of each in that order. */
    size_t *epoch_chunks;
    uint64_t *epoch_starts, epoch_seed;
    bool ordered;
} kl_shuffle;

/* Borrows the chunks. Without `stratified` they form one stratum, as in the jobs of format 1. False if out of
 * memory. The caller frees *out either way. */
bool kl_shuffle_make(const kl_cache_chunk *chunks, size_t count, uint64_t window_bytes, bool stratified,
                     kl_shuffle *out);
void kl_shuffle_free(kl_shuffle *order);
/* From now on slots have only the records that `holdout` keeps. */
void kl_shuffle_hold_out(kl_shuffle *order, kl_holdout holdout);
/* Returns the size of the chunks that all the lanes' windows need at once. */
uint64_t kl_shuffle_bytes_needed(const kl_shuffle *order, uint32_t slots);
/* Writes the indices, in the input, of a slot's records. There are as many as kl_sampler_place counts. */
void kl_shuffle_records(kl_shuffle *order, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                        uint64_t *indices);
/* These two are for data that is not shuffled whole. The first gives the records of a full window. The second
 * visits each chunk of the window in which place.offset lies. */
uint64_t kl_shuffle_window_records(const kl_shuffle *order, const kl_job *job);
void kl_shuffle_visit_window(kl_shuffle *order, const kl_job *job, kl_place place,
                             void (*visit)(void *context, size_t chunk), void *context);
kl_record_position kl_shuffle_find(const kl_shuffle *order, uint64_t index);

#endif
