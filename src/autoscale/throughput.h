/* throughput.h: how long an update takes on any number of workers and at any batch size, from the timings
 * of those that have been tried.
 *
 * An update takes the slots of its busiest worker, plus an overhead: pulls, pushes, the optimizer, waiting. A
 * slot takes a fixed time plus a time for each record. Both are kept for each count of workers, because
 * workers that share cores or links slow each other down. What has not been tried is guessed hopefully, so
 * that it gets tried. */
#ifndef KL_AUTOSCALE_THROUGHPUT_H
#define KL_AUTOSCALE_THROUGHPUT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { KL_MOST_TIMINGS = 32 };

typedef struct {
    uint32_t workers;
    uint32_t stride;         /* the batch, in starting batches */
    double slot_s, update_s; /* means */
} kl_timing;

/* Zeroed but for `slots` and `async`, it knows nothing. */
typedef struct {
    uint32_t slots;
    bool async;                         /* no worker waits for another, so slots need not divide evenly */
    kl_timing timings[KL_MOST_TIMINGS]; /* oldest first */
    size_t count;
    uint32_t repeats; /* averaged into the last */
} kl_throughput;

/* It is averaged into the last if it is of the same size, and otherwise replaces any that is. One with a
 * number that is not positive is ignored. */
void kl_throughput_add(kl_throughput *model, kl_timing timing);
void kl_throughput_forget_above(kl_throughput *model, uint32_t workers);
bool kl_throughput_has_tried(const kl_throughput *model, uint32_t workers);
bool kl_throughput_has_timed(const kl_throughput *model, uint32_t workers, uint32_t stride);
uint32_t kl_throughput_most_tried(const kl_throughput *model); /* 0 if it knows nothing */
/* Needs a timing. */
double kl_throughput_update_s(const kl_throughput *model, uint32_t workers, uint32_t stride);

#endif
