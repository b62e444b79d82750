/* read_ahead.h: works out which chunks a reader will need next, and has them fetched. It does nothing unless
 * the cache is in a bucket. */
#ifndef KL_DATA_DATASET_READ_AHEAD_H
#define KL_DATA_DATASET_READ_AHEAD_H

#include "data/dataset/chunk_cache.h"

/* Set the first two fields, and zero the rest. */
typedef struct {
    kl_chunk_cache *chunks;
    kl_shuffle *order;
    kl_shuffle next_epoch; /* A shuffle keeps the order of only one epoch. */
} kl_read_ahead;

/* For a worker that computes this slot, and will probably compute it in the next steps too. */
void kl_read_ahead_slot(kl_read_ahead *ahead, const kl_job *job, uint64_t step, uint32_t slot);

/* Gives the index in the input of a sequence's n-th record. It rises with n. */
typedef uint64_t kl_sequence(const kl_shuffle *order, uint64_t n);
/* For a reader that goes through a sequence of `size` records, and now reads `count` from `offset` on. */
void kl_read_ahead_sequence(kl_read_ahead *ahead, kl_sequence *sequence, uint64_t size, uint64_t offset,
                            size_t count);

void kl_read_ahead_free(kl_read_ahead *ahead);

#endif
