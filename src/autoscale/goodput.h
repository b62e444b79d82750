/* goodput.h: how fast a job learns, and so which batch and how many workers it should have. Goodput is
 * throughput times statistical efficiency, as in Pollux. docs/autoscaling.md has the rules. */
#ifndef KL_AUTOSCALE_GOODPUT_H
#define KL_AUTOSCALE_GOODPUT_H

#include "autoscale/throughput.h"

typedef struct {
    kl_throughput throughput;
    double noise;         /* the noise scale, in starting batches */
    uint32_t most_stride; /* the largest batch allowed, likewise; 0 is 1 */
} kl_goodput;

/* AdaScale's gain: how many updates with the starting batch one with this stride is worth. 1 to `stride`. */
double kl_goodput_gain(const kl_goodput *model, uint32_t stride);

/* These need a timing. */

/* The stride to follow `current`: at most twice that, and another only if it is clearly better. */
uint32_t kl_goodput_stride(const kl_goodput *model, uint32_t workers, uint32_t current);
/* The goodput of so many workers, each count with its best stride, over that of one. */
double kl_goodput_speedup(const kl_goodput *model, uint32_t workers);
/* How many workers the model can speak for: twice the most tried, and one beyond the slots at most. */
uint32_t kl_goodput_reach(const kl_goodput *model);

/* Chooses among `least` to `most` workers. The rest starts as 0. */
typedef struct {
    uint32_t least, most;
    double stayed_s;  /* with this count */
    uint32_t returns; /* to a count that it had tried */
    bool returned;    /* to this one */
} kl_sizer;

/* The count to go on with, now that `workers` have been timed for `seconds` more. */
uint32_t kl_sizer_advise(kl_sizer *sizer, kl_goodput *model, uint32_t workers, double seconds);

#endif
