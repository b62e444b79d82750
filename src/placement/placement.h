/* placement.h: which servers should hold each partition, and the steps from one partition map to another.
 * These are pure functions. */
#ifndef KL_PLACEMENT_PLACEMENT_H
#define KL_PLACEMENT_PLACEMENT_H

#include "placement/strategy.h"

enum { KL_WORKERS_REPLICAS = 2 };

/* Returns the most servers that can each hold something. */
uint32_t kl_placement_most_servers(const kl_spec *spec, uint32_t replicas);

/* Assigns the partitions to the servers in the map, in their order there, and puts copies on different hosts
 * where it can.
 *
 * What the strategy puts with the workers gets at least two copies, and goes to the dedicated servers if no
 * worker embeds a server. If the strategy gives the dedicated servers nothing, they share the workers' load.
 * Returns false if out of memory, or if the strategy needs a dedicated server and there is none. */
bool kl_placement_assign(kl_map *map, const kl_spec *spec, const kl_strategy *strategy, uint32_t replicas);

/* Computes the next map on the way from `now` to `goal`. No partition gains more than one holder, and none
 * has fewer holders than both maps give it. The servers of `now` keep their positions. Returns false if out
 * of memory. */
bool kl_placement_step(const kl_map *now, const kl_map *goal, kl_map *next);

#endif
