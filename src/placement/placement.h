/* placement.h: where a job's partitions should be, and the way there. Pure functions. */
#ifndef KL_PLACEMENT_PLACEMENT_H
#define KL_PLACEMENT_PLACEMENT_H

#include "placement/strategy.h"

enum { KL_WORKERS_REPLICAS = 2 };

/* The most servers that can each hold something. */
uint32_t kl_placement_most_servers(const kl_spec *spec, uint32_t replicas);

/* Deals the partitions to the servers that are in the map, those of each kind in the order of their seats,
 * with copies on different hosts where there are such. What is with the workers has two copies at least, and
 * is on the other servers if no worker has one. Those join the workers' if the strategy gives them nothing.
 * False if out of memory, or if the strategy needs servers that are not hosted and there is none. */
bool kl_placement_assign(kl_map *map, const kl_spec *spec, const kl_strategy *strategy, uint32_t replicas);

/* The next map on the way from `now` to `goal`: no partition has more than one new holder, and none has fewer
 * holders than both give it. The servers of `now` keep their positions. False if out of memory. */
bool kl_placement_step(const kl_map *now, const kl_map *goal, kl_map *next);

#endif
