#include "job/noise_scale.h"

#include <math.h>

/* The products of different slots' gradients hold no noise, and what the sum has beyond them is noise. An
 * epoch draws its records without replacement, so those products fall short of the signal by one record's
 * variance over the size of the data. */
void kl_noise_add(kl_noise *noise, kl_noise_sample sample, double keep) {
    if (sample.weight_squares > 1 - 1e-9) return;
    double products = (sample.squares - sample.slot_squares) / (1 - sample.weight_squares);
    double spread = (sample.squares - products) * (double)sample.records;
    double shortfall = spread / (double)sample.data_records;
    if (!isfinite(spread)) return;
    noise->signal = keep * noise->signal + (1 - keep) * (products + shortfall);
    noise->variance = keep * noise->variance + (1 - keep) * (spread - shortfall);
}

double kl_noise_scale(const kl_noise *noise, double most) {
    if (noise->variance <= 0) return 0;
    return noise->signal > 0 ? fmin(noise->variance / noise->signal, most) : most;
}
