/* rebalance.h: moves partitions to where they should be after a loss, a resize, a drain or a change of
 * strategy, while the job trains.
 *
 * The new holders copy in the background until they have nearly caught up, and copy the last changes between
 * two steps. A recovery then installs the new map. Any earlier recovery abandons the move. */
#ifndef KL_MASTER_REBALANCE_H
#define KL_MASTER_REBALANCE_H

#include "master/placement.h"

typedef enum { KL_NO_MOVE, KL_COPYING, KL_CAUGHT_UP, KL_LAST_ROUND, KL_ARRIVED } kl_move_stage;

typedef struct {
    kl_context *ctx;
    kl_placer *placer;
    kl_move_stage stage;
    uint64_t stage_us; /* When this stage began. */
    kl_map next;       /* The map that the move leads to. */
    bool due;          /* The map may no longer be the right one. */
    bool evacuating;   /* Holders are leaving, and only a checkpoint can take their partitions. */
    uint64_t changed_us, retry_us;
    uint32_t failures; /* The moves in a row that have failed. */
} kl_rebalancer;

void kl_rebalancer_free(kl_rebalancer *rebalancer);

/* Has the map reviewed. After kl_rebalancer_expect_servers, missing servers get one timeout to join first. */
void kl_rebalancer_review(kl_rebalancer *rebalancer);
void kl_rebalancer_expect_servers(kl_rebalancer *rebalancer);
/* Begins a move if one is due. Returns true if it has set `evacuating` instead: the caller must then take a
 * checkpoint and dismiss the leaving servers. No checkpoint may be in progress on the servers. */
bool kl_rebalancer_begin(kl_rebalancer *rebalancer, kl_span map_bytes);
/* Returns false if the copy failed, so that a recovery must end the move. */
bool kl_rebalancer_on_copied(kl_rebalancer *rebalancer, kl_member *server, kl_outcome outcome);
/* Whether the step in progress should be abandoned for the last round. */
bool kl_rebalancer_should_interrupt(const kl_rebalancer *rebalancer);
/* Call it between two steps, in the stage KL_CAUGHT_UP. */
void kl_rebalancer_begin_last_round(kl_rebalancer *rebalancer);

/* A recovery has begun, or has settled. Only a move that has arrived survives the first. */
void kl_rebalancer_on_fence(kl_rebalancer *rebalancer);
void kl_rebalancer_on_settled(kl_rebalancer *rebalancer);

#endif
