/* scale.h: asking a running job for another size. */
#ifndef KL_SUPERVISOR_SCALE_H
#define KL_SUPERVISOR_SCALE_H

#include "proto/message.h"
#include "storage/storage.h"

/* Returns once the size is in the job's control record, where any later master finds it. Either number may be
 * KL_UNCHANGED. If `storage` is a copy of a job's folder, the original job is never resized. */
kl_code kl_scale_job(kl_storage *storage, kl_size size, kl_error *err);

#endif
