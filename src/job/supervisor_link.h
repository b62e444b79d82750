/* supervisor_link.h: two signals between a supervisor and a worker that it started, which work through any
 * wrapper and need no master. For a worker that has no supervisor, they do nothing. */
#ifndef KL_JOB_SUPERVISOR_LINK_H
#define KL_JOB_SUPERVISOR_LINK_H

#include "base/fs.h"

/* A lifeline is two pipes that only a supervisor holds. When they close, even because it was killed, its
 * child ends, along with all that the child has started. One pipe would not do, since before Linux 5.6 any
 * process that closed its copy would set off the signal. */
typedef struct {
    int group[2];    /* The kernel kills the child's process group when either end closes. */
    int descendants; /* A write end, which workers watch. */
} kl_lifeline;

#define KL_NO_LIFELINE ((kl_lifeline){{-1, -1}, -1})

/* The caller must cut it, even after a failure. */
kl_code kl_lifeline_open(kl_lifeline *line, kl_error *err);
void kl_lifeline_cut(kl_lifeline *line);
/* The child calls this between fork and exec, once it leads a process group. */
void kl_lifeline_tie(const kl_lifeline *line);
/* Returns the NAME=VALUE by which the child's descendants find the lifeline. */
kl_path kl_lifeline_variable(const kl_lifeline *line);
/* A worker calls this, since a wrapper such as `timeout` or `setsid` may have put it in another process
 * group. That group is then also killed when the line is cut, or at once if the supervisor has gone. */
void kl_lifeline_join(void);

/* A worker leaves this file when it is through with the job. It tells the script's own work after training,
 * which may take any time, from a worker that hangs. The supervisor removes it. A pod has no supervisor, so
 * there $KILTER_FINISH_MARK names the file, and the job's monitor looks for it. */
kl_path kl_finish_mark_path(const char *folder, uint64_t launch);
void kl_finish_mark_leave(const char *folder);

#endif
