/* cost_model.h: the cost model, and what `auto` makes of it. Pure functions.
 *
 * A step takes its computing plus the time of each flow on its busiest link. A strategy that has been tried
 * on this cluster takes what it took. */
#ifndef KL_PLACEMENT_COST_MODEL_H
#define KL_PLACEMENT_COST_MODEL_H

#include "placement/traffic.h"

/* Zeroed, nothing has been measured, and the links' rates are taken as given. */
typedef struct {
    double step_seconds[KL_STRATEGY_KINDS]; /* 0 if it was not tried; infinite if it did not work */
    double rate;                            /* of the links, by the last trial's pushes */
    double other_seconds;                   /* of that trial's step, not on the network */
    uint64_t model_bytes;
} kl_cost_measurements;

typedef struct {
    kl_strategy_kind kind;
    double seconds[KL_STRATEGY_KINDS]; /* 0 for one that was not considered */
    char reason[320];
} kl_strategy_choice;

/* For a cluster whose traffic has been counted, and whose links all have a rate of 1. */
void kl_evidence_add(kl_cost_measurements *evidence, const kl_topology *cluster, kl_strategy_kind kind,
                     double step_seconds, double push_seconds);
/* For a cluster whose traffic has been counted. */
double kl_predict_step(const kl_cost_measurements *evidence, const kl_topology *cluster);
/* It keeps `current` unless another is clearly better. The cluster's counts are overwritten. False if out of
 * memory. */
bool kl_choose_strategy(kl_topology *cluster, const kl_cost_measurements *evidence, kl_strategy_kind current,
                        kl_strategy_choice *out);

#endif
