/* local_folder.h: where a job keeps what concerns only this machine: its processes' logs, their finish marks
 * and the page's token. */
#ifndef KL_JOB_LOCAL_FOLDER_H
#define KL_JOB_LOCAL_FOLDER_H

#include "storage/storage.h"

/* It is the job's folder itself, unless that is in a bucket. It may not exist yet. */
kl_path kl_job_local_folder(const char *folder);
/* For a job in a bucket, makes that folder so that only this user can enter it. */
kl_code kl_job_local_folder_make(const char *folder, kl_error *err);
/* For a job in a bucket, copies the end of each of this machine's logs there, as logs/NAME@HOST.log. They are
 * only for people, so it gives up at the first failure. */
void kl_job_local_folder_upload_logs(kl_storage *bucket);

#endif
