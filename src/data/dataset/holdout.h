/* holdout.h: which of a data set's records are held out of training. It is a pure function of the counts and
 * a seed, and needs no list.
 *
 * The input is cut into equal blocks, and each block holds out one run of consecutive records at a seeded
 * place. So the held records come evenly from all over the input, however it is sorted. */
#ifndef KL_DATA_DATASET_HOLDOUT_H
#define KL_DATA_DATASET_HOLDOUT_H

#include <stdint.h>

/* Zeroed, it holds nothing out. */
typedef struct {
    uint64_t kept, held; /* These add up to the number of records. */
    uint64_t blocks;     /* At most `held`. Its product with the number of records must fit in 64 bits. */
    uint64_t seed;
    /* It moves every run on by so many records. With runs of one record, the folds from 0 to kept / held hold
     * out different records. */
    uint32_t fold;
} kl_holdout;

/* These return the place in the input of the n-th record that is kept for training, and of the n-th that is
 * held out. Both rise with n. */
uint64_t kl_holdout_kept(const kl_holdout *holdout, uint64_t n);
uint64_t kl_holdout_held(const kl_holdout *holdout, uint64_t n);
/* Returns how many of the records before `place` are kept. */
uint64_t kl_holdout_kept_before(const kl_holdout *holdout, uint64_t place);

#endif
