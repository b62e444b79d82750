/* trainer_identity.h: how a trainer's process describes itself to the task queue, which tells from that
 * whether it belongs to the run that made the passes so far. */
#ifndef KL_COMPAT_CLIENT_TRAINER_IDENTITY_H
#define KL_COMPAT_CLIENT_TRAINER_IDENTITY_H

#include "compat/protocol/queue_messages.h"

/* Any thread may call. A child that is forked after the first call counts as its parent. */
kl_queue_process kl_queue_this_process(void);

#endif
