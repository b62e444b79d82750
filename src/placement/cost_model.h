/* cost_model.h: predicts the time of a step under each strategy, and chooses one for `--strategy auto`. These
 * are pure functions.
 *
 * A step takes its computing time, plus the time of each flow on that flow's busiest link. For a strategy
 * that has been tried on this cluster, the measured time is used instead. */
#ifndef KL_PLACEMENT_COST_MODEL_H
#define KL_PLACEMENT_COST_MODEL_H

#include "placement/traffic.h"

/* When this is zeroed, nothing has been measured, and the links' rates are taken as given. */
typedef struct {
    double step_seconds[KL_STRATEGY_KINDS]; /* It is 0 if not tried, and infinite if it did not work. */
    double rate;          /* This is the links' bytes a second, judged by the last trial's pushes. */
    double other_seconds; /* This is the part of that trial's step not spent on the network. */
    uint64_t model_bytes;
} kl_cost_measurements;

typedef struct {
    kl_strategy_kind kind;
    double seconds[KL_STRATEGY_KINDS]; /* It is 0 for a strategy that was not considered. */
    char reason[320];
} kl_strategy_choice;

/* Records a trial of one strategy. The cluster's traffic must have been counted, and its links must all have
 * a rate of 1. */
void kl_cost_measurements_add(kl_cost_measurements *measured, const kl_topology *cluster,
                              kl_strategy_kind kind, double step_seconds, double push_seconds);
/* Returns the predicted seconds of a step. The cluster's traffic must have been counted. */
double kl_predict_step(const kl_cost_measurements *measured, const kl_topology *cluster);
/* Keeps `current` unless another strategy is clearly better. Overwrites the cluster's traffic counts. Returns
 * false if out of memory. */
bool kl_choose_strategy(kl_topology *cluster, const kl_cost_measurements *measured, kl_strategy_kind current,
                        kl_strategy_choice *out);

#endif
