/* control.h: keeps the job's control record (job/control.h) for the master of one term.
 *
 * The master changes `record` in place as it decides things. This module notices the changes and stores them
 * in the background, so no step waits for it. A successor may therefore miss the decisions of the last few
 * milliseconds. That never changes the model, and `kilter scale` repeats a request until it is stored.
 *
 * Invariant 5: no worker that the record lists as faulty is a member. */
#ifndef KL_MASTER_CONTROL_H
#define KL_MASTER_CONTROL_H

#include "job/control.h"
#include "master/config.h"

typedef struct {
    kl_control record;
    bool took_over; /* The job was running under another master a moment ago. */

    kl_io *io;
    kl_control storing; /* The copy that was last handed to `task`. */
    kl_io_task task;
    uint64_t due_us;
} kl_controller;

/* Starts from the stored record, or from nothing if that cannot be read. A master that takes over keeps every
 * decision. One that starts a new run keeps only the batch plan and the last generation. */
void kl_controller_open(kl_controller *controller, kl_io *io, kl_storage *storage,
                        const kl_master_config *config);
/* Starts to store the record if that is due. Call it on every tick. */
void kl_controller_store(kl_controller *controller);

bool kl_controller_is_faulty(const kl_controller *controller, uint64_t worker_id);
/* If the list is full, the oldest entry is dropped. */
void kl_controller_add_faulty(kl_controller *controller, kl_faulty_worker worker);

#endif
