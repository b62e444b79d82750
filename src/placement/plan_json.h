/* plan_json.h: a plan as JSON, which is also the form of a strategy file. docs/strategies.md lists the
 * fields.
 */
#ifndef KL_PLACEMENT_PLAN_JSON_H
#define KL_PLACEMENT_PLAN_JSON_H

#include "placement/cost_model.h"

/* Counts the cluster's traffic under the map. `choice` is NULL unless the strategy is auto's. The caller owns
 * the result, which is NULL if out of memory. */
json_t *kl_plan_describe(kl_topology *cluster, const kl_map *map, const kl_strategy *strategy,
                         const kl_cost_measurements *measured, const kl_strategy_choice *choice);

#endif
