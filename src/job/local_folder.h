/* local_folder.h: where a job keeps what concerns only this machine: its processes' logs, their finish marks
 * and the page's token. */
#ifndef KL_JOB_LOCAL_FOLDER_H
#define KL_JOB_LOCAL_FOLDER_H

#include "base/fs.h"

/* It is the job's folder itself, unless that is in a bucket. It may not exist yet. */
kl_path kl_job_local_folder(const char *folder);
/* For a job in a bucket, makes that folder so that only this user can enter it. */
kl_code kl_job_local_folder_make(const char *folder, kl_error *err);

#endif
