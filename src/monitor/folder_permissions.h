/* folder_permissions.h: whether a job is private, by the permissions of its folder. */
#ifndef KL_MONITOR_FOLDER_PERMISSIONS_H
#define KL_MONITOR_FOLDER_PERMISSIONS_H

#include <stdbool.h>

/* Returns whether every user of this machine may now read the files that the job's metrics are made from. It
 * returns false when in doubt. */
bool kl_everyone_may_read_job(const char *folder);

#endif
