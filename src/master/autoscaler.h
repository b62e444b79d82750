/* autoscaler.h: times the job's updates and fits the goodput model to them. From that it estimates what more
 * workers would bring and, with --workers MIN:MAX, sets the number of workers in the control record. */
#ifndef KL_MASTER_AUTOSCALER_H
#define KL_MASTER_AUTOSCALER_H

#include "autoscale/goodput.h"
#include "master/context.h"

/* Commits in a row with the same number of workers and the same stride, which make one timing. */
typedef struct {
    uint32_t workers, stride;
    uint32_t warm_up; /* The commits that are still to be left out. */
    uint64_t commits, us, slots, slot_us;
} kl_timing_window;

typedef struct {
    kl_context *ctx;
    kl_goodput model;
    kl_timing_window window;
    kl_sizer sizer;
    json_t
        *speedup; /* For the status: the speedup of 1, 2, ... workers. It is NULL until there is a timing. */
} kl_autoscaler;

/* Takes the timings from the control record. `status` is that of the master that is taken over, or NULL; its
 * speedups are shown until there are new ones. */
void kl_autoscaler_recall(kl_autoscaler *autoscaler, const json_t *status);
void kl_autoscaler_free(kl_autoscaler *autoscaler);

/* A worker has reported its times for a lease of `slots` training slots. */
void kl_autoscaler_time_slots(kl_autoscaler *autoscaler, uint32_t slots, kl_times times);
/* Call it after each commit of training. Returns true if the model has a new timing, of `window.workers`
 * workers. `is_awaited` says that a choice of batch size waits for one, so that a short window will do. */
bool kl_autoscaler_time_commit(kl_autoscaler *autoscaler, bool is_awaited);

#endif
