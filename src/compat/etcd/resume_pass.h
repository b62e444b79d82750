/* resume_pass.h: what carries a job in Paddle's mode over the loss of its etcd.
 *
 * A pserver keeps the queue's pass with each checkpoint. If it has trained and finds that etcd has forgotten
 * it, it writes that pass to master/resume_pass. The key tells a master with no state where to go on, and
 * tells a pserver with no checkpoint that it should have had one. */
#ifndef KL_COMPAT_ETCD_RESUME_PASS_H
#define KL_COMPAT_ETCD_RESUME_PASS_H

#include <stdbool.h>

#include "compat/etcd/endpoints.h"

#define KL_QUEUE_STATE_KEY "master/state"
#define KL_RESUME_KEY "master/resume_pass"

/* Sets *pass to the queue's pass. Leaves it unchanged if etcd has no queue that has begun. */
kl_code kl_resume_read_queue(kl_store *store, uint32_t *pass, kl_error *err);
/* Returns KL_ENOTFOUND if no pserver has written the key. */
kl_code kl_resume_read(kl_store *store, uint32_t *pass, kl_error *err);
/* Writes the key, unless it has a later pass. */
kl_code kl_resume_write(kl_store *store, uint32_t pass, kl_error *err);

#endif
