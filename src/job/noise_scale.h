/* noise_scale.h: the gradient noise scale: the variance of one record's gradient, summed over its elements,
 * divided by the squared norm of the whole data set's gradient. A batch of that many records is half noise.
 */
#ifndef KL_JOB_NOISE_SCALE_H
#define KL_JOB_NOISE_SCALE_H

#include <stdint.h>

/* A sample describes one update, whose gradient is the sum of its slots' gradients, each weighted by its
 * share of the records. */
typedef struct {
    double squares;        /* The squared norm of that sum. */
    double slot_squares;   /* The sum of the weighted gradients' squared norms. */
    double weight_squares; /* The sum of the squares of the shares. */
    uint64_t records, data_records;
} kl_noise_sample;

/* These are exponential moving averages. Start with them zeroed. */
typedef struct {
    double signal, variance;
} kl_noise;

/* Adds a sample with the weight 1 - `keep`, and multiplies the earlier ones by `keep`. A sample that has
 * under two slots, or is not finite, is ignored. */
void kl_noise_add(kl_noise *noise, kl_noise_sample sample, double keep);
/* Returns the noise scale in records, capped at `most`. It is `most` if no signal shows, and 0 before the
 * first sample. */
double kl_noise_scale(const kl_noise *noise, double most);

#endif
