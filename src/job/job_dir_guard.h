/* job_dir_guard.h: a disk that changes a job's folder only while it still holds that job.
 *
 * Users delete the folder of a running job, and start another job under the same path. Every call that would
 * change something first reads the job's id, and fails as kl_job_dir_check_id does. A draft is made before
 * the check that precedes its rename, so it either goes with the old folder or is never published. */
#ifndef KL_JOB_JOB_DIR_GUARD_H
#define KL_JOB_JOB_DIR_GUARD_H

#include "base/fs.h"

typedef struct {
    kl_disk disk; /* This is first, so that the disk is its guard. */
    kl_path folder;
    uint64_t job_id;
} kl_job_dir_guard;

/* Any thread may use guard->disk afterwards. There is nothing to release. */
void kl_job_dir_guard_init(kl_job_dir_guard *guard, const char *folder, uint64_t job_id);

#endif
