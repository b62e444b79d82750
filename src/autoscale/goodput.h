/* goodput.h: how fast a job learns, and so which batch size and how many workers it should have. Goodput is
 * throughput times statistical efficiency, as in Pollux. A batch size is given as a stride: a multiple of the
 * job's starting batch. docs/autoscaling.md has the rules. */
#ifndef KL_AUTOSCALE_GOODPUT_H
#define KL_AUTOSCALE_GOODPUT_H

#include "autoscale/throughput.h"

typedef struct {
    kl_throughput throughput;
    double noise;         /* This is the gradient noise scale, in starting batches. */
    uint32_t most_stride; /* This is the largest stride allowed; 0 counts as 1. */
} kl_goodput;

/* Returns AdaScale's gain: how many updates with the starting batch one update with this stride is worth. It
 * lies between 1 and `stride`. */
double kl_goodput_gain(const kl_goodput *model, uint32_t stride);

/* The functions below need a model with at least one timing. */

/* Returns the stride to use after `current`. It is at most twice that, and differs only if it is clearly
 * better. */
uint32_t kl_goodput_stride(const kl_goodput *model, uint32_t workers, uint32_t current);
/* Returns the goodput of that many workers over that of one, each with its best stride. */
double kl_goodput_speedup(const kl_goodput *model, uint32_t workers);
/* Returns the most workers for which the model can predict: twice the most tried, but at most one more than
 * the slots. */
uint32_t kl_goodput_reach(const kl_goodput *model);

/* A sizer chooses a count from `least` to `most` workers. Its other fields start as 0. */
typedef struct {
    uint32_t least, most;
    double stayed_s;  /* This is the time spent at the current count. */
    uint32_t returns; /* This counts the returns to a count that had been tried. */
    bool returned;    /* The current count had been tried before. */
} kl_sizer;

/* Returns the count to go on with, now that `workers` have been timed for `seconds` more. */
uint32_t kl_sizer_advise(kl_sizer *sizer, kl_goodput *model, uint32_t workers, double seconds);

#endif
