/* throughput.h: predicts how long an update takes with any number of workers and any batch size, from the
 * timings of those that have been tried.
 *
 * An update takes as long as its busiest worker's slots, plus an overhead for pulls, pushes, the optimizer
 * and waiting. A slot takes a fixed time plus a time for each record. Both are kept for each worker count,
 * because workers that share cores or links slow each other down. The guess for what has not been tried is
 * optimistic, so that it gets tried. */
#ifndef KL_AUTOSCALE_THROUGHPUT_H
#define KL_AUTOSCALE_THROUGHPUT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { KL_MOST_TIMINGS = 32 };

typedef struct {
    uint32_t workers;
    uint32_t stride;         /* This is the batch size, in starting batches. */
    double slot_s, update_s; /* These are mean times. */
} kl_timing;

/* To start a model, set `slots` and `async`, and zero the rest. */
typedef struct {
    uint32_t slots;
    bool async; /* No worker waits for another, so the slots need not divide evenly. */
    kl_timing timings[KL_MOST_TIMINGS]; /* The oldest comes first. */
    size_t count;
    uint32_t repeats; /* This many timings are averaged in the last entry. */
} kl_throughput;

/* A timing with the same workers and stride as the last is averaged into it. Otherwise it replaces any older
 * one of that size. A timing with a number that is not positive is ignored. */
void kl_throughput_add(kl_throughput *model, kl_timing timing);
void kl_throughput_forget_above(kl_throughput *model, uint32_t workers);
bool kl_throughput_has_tried(const kl_throughput *model, uint32_t workers);
bool kl_throughput_has_timed(const kl_throughput *model, uint32_t workers, uint32_t stride);
uint32_t kl_throughput_most_tried(const kl_throughput *model); /* Returns 0 if there is no timing. */
/* The model must have at least one timing. */
double kl_throughput_update_s(const kl_throughput *model, uint32_t workers, uint32_t stride);

#endif
