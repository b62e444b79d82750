/* job_lock.h: the lock that keeps a second run out of a job's folder. */
#ifndef KL_JOB_JOB_LOCK_H
#define KL_JOB_JOB_LOCK_H

#include <stdbool.h>

#include "base/error.h"

/* Holds the lock until the caller closes *fd. Roles that are started one by one share it. */
kl_code kl_job_lock(const char *folder, bool shared, int *fd, kl_error *err);
bool kl_job_is_locked(const char *folder);

#endif
