/* noise_scale.h: the gradient noise scale: the variance of one record's gradient, summed over its elements,
 * divided by the squared norm of the whole data set's gradient. A batch of that many records is half noise.
 */
#ifndef KL_JOB_NOISE_SCALE_H
#define KL_JOB_NOISE_SCALE_H

#include <stdint.h>

/* One update. Its gradient is the sum of its slots' gradients, each weighted by its share of the records. */
typedef struct {
    double squares;        /* of that sum */
    double slot_squares;   /* of the weighted gradients, added up */
    double weight_squares; /* of the shares, added up */
    uint64_t records, data_records;
} kl_noise_sample;

/* Moving sums. Zeroed, it knows nothing. */
typedef struct {
    double signal, variance;
} kl_noise;

/* The earlier samples count `keep` times as much as they did, and this one 1 - keep times. One with under two
 * slots, or that is not finite, is ignored. */
void kl_noise_add(kl_noise *noise, kl_noise_sample sample, double keep);
/* In records, at most `most`, which is also the answer where no signal shows. 0 if it knows nothing. */
double kl_noise_scale(const kl_noise *noise, double most);

#endif
