/* launch.h: what passes between a supervisor and a worker that it started, whatever wrappers stand between
 * them and whether or not there is a master. For a worker among single roles, none of it does anything. */
#ifndef KL_JOB_LAUNCH_H
#define KL_JOB_LAUNCH_H

#include <sys/types.h>

#include "base/fs.h"

/* A lifeline is a pipe of which a supervisor holds both ends. When it closes, even because the supervisor was
 * killed, the kernel itself kills the process groups that are tied to it. */

/* Ties a group to one end. Safe between fork and exec. */
bool kl_lifeline_tie(int fd, pid_t group);
/* The NAME=VALUE by which a child's descendants find this read end of the caller's. */
kl_path kl_lifeline_variable(int fd);
/* For a worker: ties its own group too, since a wrapper such as `timeout` or `setsid` may have made a new
 * one. If the supervisor has gone already, the group is killed at once. */
void kl_lifeline_join(void);

/* A worker leaves this file when it is through with the job. It tells the script's own work after training,
 * which may take any time, from a worker that hangs. The supervisor removes it. */
kl_path kl_finish_mark_path(const char *folder, uint64_t launch);
void kl_finish_mark_leave(const char *folder);

#endif
