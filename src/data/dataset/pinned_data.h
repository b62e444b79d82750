/* pinned_data.h: how a running job keeps the records that it began with.
 *
 * A pin is a small file in the job's folder that ties the paths and options by which a data set was asked for
 * to its records in the cache. While the job runs, a process that asks in the same words gets those records
 * and does not look at the files. Pins last for one run: the next reads the files again, and the job's spec
 * refuses them if they have changed. */
#ifndef KL_DATA_DATASET_PINNED_DATA_H
#define KL_DATA_DATASET_PINNED_DATA_H

#include "base/fs.h"

#define KL_PIN_PREFIX ".kilter-pin-"

/* The job's cache folder, which also holds its pins. */
kl_path kl_job_data_folder(const char *job_folder);
kl_path kl_pin_path(const char *job_folder, uint64_t key);

/* A program may rewrite a file and open it again, so each time that a process opens the same data has a pin
 * of its own. The first function gives the key of the next, and the second counts one that has been opened.
 * Any thread may call them. */
uint64_t kl_pin_next_key(uint64_t request_key);
kl_code kl_pin_use_key(uint64_t key, kl_error *err);

/* A client notes that a job has accepted this process. What the process opens from then on is not pinned: a
 * replacement skips the tasks before its own, so its n-th opening is not that of the worker it replaces. */
void kl_pins_note_joined(void);
bool kl_pins_has_joined(void);

/* Says whether this process joins a run that has begun, and so must follow its pins. */
bool kl_pins_are_binding(const char *job_folder);
/* Says whether data may be pinned as soon as it is opened. Otherwise the job must first accept it: a worker
 * with the wrong data would leave a pin that gets workers with the right data refused too. */
bool kl_pins_are_free(const char *job_folder);

/* A supervisor calls this at the start of its run, holding the folder's lock. */
kl_code kl_pins_clear(const char *job_folder, kl_error *err);
/* A master with no supervisor calls this. It clears the pins unless the master is taking over a run in
 * progress. */
kl_code kl_pins_clear_if_ended(const char *job_folder, kl_error *err);

#endif
