/* parent.h: simulated jobs that continue another. The parent is the same model, trained undisturbed. */
#ifndef KL_SIM_PARENT_H
#define KL_SIM_PARENT_H

#include "checkpoint/parent_source.h"
#include "sim/cluster.h"

typedef struct sim_parent {
    sim_cluster cluster;
    kl_parent_source source;
    sim_storage folder; /* The child reads this, which shows the cluster's objects until it is deleted. */
} sim_parent;

/* Prepares a parent for that child. The caller then runs `parent->cluster` to its end. */
void sim_parent_init(sim_parent *parent, const sim_recipe *child);
/* Makes the job of `child`, which has not begun, start from the finished parent. */
void sim_parent_give(sim_parent *parent, sim_cluster *child);
/* Deletes the child's parent as soon as a user may: once it trains on, and has a checkpoint. */
void sim_parent_delete_if_allowed(sim_cluster *child);
void sim_parent_free(sim_parent *parent);

/* Whether one job of the two's epochs together must give the same weights as the child. If so, it is *whole.
 */
bool sim_parent_joined_recipe(const sim_recipe *child, sim_recipe *whole);

#endif
