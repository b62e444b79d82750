/* invariants.h: checks the numbered invariants that the headers in src/master state. */
#ifndef KL_SIM_INVARIANTS_H
#define KL_SIM_INVARIANTS_H

#include "master/master.h"

/* What the last check of the same master saw. It is zeroed before the first. */
typedef struct {
    kl_generation generation;
    kl_generation step_generation; /* The generation in which `step` was seen outside a recovery. */
    int64_t step;
} sim_master_history;

/* Call it between two events. Returns the number of the first invariant that is broken, or 0. */
int sim_broken_invariant(const kl_master *master, sim_master_history *history);

#endif
