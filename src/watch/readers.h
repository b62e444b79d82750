/* readers.h: whether a job is private, by the permissions of its folder. */
#ifndef KL_WATCH_READERS_H
#define KL_WATCH_READERS_H

#include <stdbool.h>

/* Whether every user of this machine may now read the files that the job's metrics are made from. False when
 * in doubt. */
bool kl_everyone_may_read_job(const char *folder);

#endif
