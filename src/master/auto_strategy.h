/* auto_strategy.h: times steps under the map in use, lets `--strategy auto` choose by that, and writes the
 * plan file that `kilter plan` reads. */
#ifndef KL_MASTER_AUTO_STRATEGY_H
#define KL_MASTER_AUTO_STRATEGY_H

#include "master/rebalance.h"
#include "placement/cost_model.h"

typedef struct {
    kl_context *ctx;
    kl_placer *placer;
    kl_rebalancer *rebalancer;
    kl_cost_measurements evidence;
    uint64_t cluster_hash; /* Of the cluster that `evidence` was measured on. */
    kl_strategy_choice choice;
    kl_table_keys *keys; /* For each table, the keys of an average step. */

    struct {
        uint64_t since_us;    /* 0 until the trial has begun. */
        int64_t since_update; /* The update at which it began, or is to begin. */
        uint64_t push_us, slots;
        kl_table_keys *keys;
        uint64_t due_us; /* It ends no sooner. This is 0 until the map in use has had a trial. */
    } trial;

    bool file_is_stale;
    uint64_t written_us;
    kl_master_task task;
    json_t *writing;
} kl_planner;

void kl_planner_free(kl_planner *planner);

/* Begins a new trial, because the map or the batch size has changed. It must precede the calls below. */
void kl_planner_restart(kl_planner *planner);
/* Counts the traffic of an accepted attempt of training. */
void kl_planner_note_traffic(kl_planner *planner, const kl_message *done);
/* A server in a worker could not be reached, so `auto` gives up the strategies that need such servers. */
void kl_planner_distrust_hosts(kl_planner *planner);
/* Ends a trial that is long enough, acts on it, and updates the plan file. Call it only outside recoveries.
 * If the job is `ending`, any trial will do for the file, and the strategy stays. */
void kl_planner_poll(kl_planner *planner, bool ending);

#endif
