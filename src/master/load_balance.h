/* load_balance.h: how many slots each worker gets, by its measured speed.
 *
 * Workers of about the same speed get equal shares, so that they keep their lanes and whole nodes of the slot
 * tree. A worker's speed is the best of its last few leases, so that one slow lease changes nothing; that
 * case is left to master/stragglers.h. */
#ifndef KL_MASTER_LOAD_BALANCE_H
#define KL_MASTER_LOAD_BALANCE_H

#include "master/members.h"

/* A worker has reported its times for a lease of `slots` training slots. */
void kl_load_note_times(kl_member *worker, uint32_t slots, kl_times times);
/* Divides `slots` among `count` workers. It moves those that get some to the front, puts their shares in
 * `shares`, and returns their number. If `times_work`, the work will be timed, so a worker that was left out
 * as too slow gets a slot now and then. */
uint32_t kl_load_balance(kl_member **workers, uint32_t count, uint32_t slots, bool times_work,
                         uint64_t now_us, uint32_t *shares);

#endif
