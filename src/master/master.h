/* master.h: the master of one term, as a state machine (net/io.h). Only its driver's thread may call it. */
#ifndef KL_MASTER_MASTER_H
#define KL_MASTER_MASTER_H

#include "job/control.h"
#include "master/config.h"
#include "monitor/recorder.h"

typedef struct kl_master kl_master;

/* The highest term of which the folder has a trace. A new master's must be higher, whatever the store says.
 */
kl_code kl_master_last_term(kl_storage *storage, uint32_t *term, kl_error *err);
/* Reads what earlier masters left in the folder. The caller owns *out, which is NULL on failure. */
kl_code kl_master_open(kl_io *io, kl_storage *storage, const kl_master_config *config, kl_master **out,
                       kl_error *err);
/* Call it once the driver has stopped and no I/O task runs. Accepts NULL. */
void kl_master_close(kl_master *master);
kl_machine *kl_master_machine(kl_master *master);

/* The next three are events, so the driver calls them only between other events. */

/* Takes a checkpoint if that can be done, and ends. */
void kl_master_stop(kl_master *master);
/* Does the same, but if a successor can be expected, the job trains on meanwhile and is left to it. */
void kl_master_hand_over(kl_master *master);
/* Sets the size that the job should have. Either number may be KL_UNCHANGED. */
void kl_master_scale(kl_master *master, kl_size size);

const kl_master_end *kl_master_outcome(const kl_master *master);
/* The master starts no write once it has ended, so the driver stores the last record and the last status. */
const kl_control *kl_master_control(const kl_master *master);
/* The caller owns the status, which is NULL if memory runs out. */
json_t *kl_master_status(const kl_master *master);
/* What the job's history is made from. It is borrowed until the next event. */
kl_history_update kl_master_history_update(kl_master *master, kl_process_facts facts);
/* Lets a test read the modules' state, as master/view.h describes. */
struct kl_master_view kl_master_inspect(const kl_master *master);

#endif
