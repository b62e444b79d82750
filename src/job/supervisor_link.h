/* supervisor_link.h: what passes between a supervisor and a worker that it started, whatever wrappers stand
 * between them and whether or not there is a master. For a worker among single roles, none of it does
 * anything. */
#ifndef KL_JOB_SUPERVISOR_LINK_H
#define KL_JOB_SUPERVISOR_LINK_H

#include "base/fs.h"

/* Pipes that only a supervisor holds. When they close, even because it was killed, its child ends with all
 * that the child has started. They are two, since before Linux 5.6 any process that let go of the first would
 * set off its signal. */
typedef struct {
    int group[2];    /* The kernel kills the child's process group when either end closes. */
    int descendants; /* A write end, which workers watch. */
} kl_lifeline;

#define KL_NO_LIFELINE ((kl_lifeline){{-1, -1}, -1})

/* The caller cuts it, also after a failure. */
kl_code kl_lifeline_open(kl_lifeline *line, kl_error *err);
void kl_lifeline_cut(kl_lifeline *line);
/* For the child, between fork and exec, once it leads a group. */
void kl_lifeline_tie(const kl_lifeline *line);
/* The NAME=VALUE by which the child's descendants find it. */
kl_path kl_lifeline_variable(const kl_lifeline *line);
/* For a worker, which a wrapper such as `timeout` or `setsid` may have put in another group: that group is
 * killed too when the line is cut, or at once if the supervisor has gone. */
void kl_lifeline_join(void);

/* A worker leaves this file when it is through with the job. It tells the script's own work after training,
 * which may take any time, from a worker that hangs. The supervisor removes it. A pod has no supervisor, so
 * there $KILTER_FINISH_MARK names the file, and the job's monitor looks for it. */
kl_path kl_finish_mark_path(const char *folder, uint64_t launch);
void kl_finish_mark_leave(const char *folder);

#endif
