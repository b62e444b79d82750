/* hung_workers.h: what a supervisor does about workers that neither work nor exit: those that wait for the
 * terminal, those that never join, and those that are still stuck when the job is done. */
#ifndef KL_SUPERVISOR_HUNG_WORKERS_H
#define KL_SUPERVISOR_HUNG_WORKERS_H

#include "supervisor/process_set.h"

/* It starts zeroed. */
typedef struct {
    uint32_t terminal_stops;
    uint64_t done_ms;     /* When the job was first seen to be done, or 0. */
    uint64_t released_ms; /* When a worker was first seen to have finished the job and exited, or 0. */
} kl_hangs;

/* Kills the workers that are stopped for using the terminal. Fails if that leaves no worker. */
kl_code kl_hangs_check_terminal(kl_hangs *hangs, kl_process_set *set, kl_error *err);
/* While the job runs: logs each worker that has not joined long after its start. */
void kl_hangs_name_absent(kl_process_set *set, const json_t *status, uint64_t now_ms);
/* Once the job is done: kills the workers that are still stuck in it. A worker that has got through the job
 * and still runs is never touched, however long it then takes. */
void kl_hangs_end_leftovers(kl_hangs *hangs, kl_process_set *set, uint64_t now_ms);
/* Once the job is done: returns whether no worker has run the rest of its script, and none can be expected
 * to. */
bool kl_hangs_needs_last_worker(const kl_hangs *hangs, const kl_process_set *set, uint64_t now_ms);

#endif
