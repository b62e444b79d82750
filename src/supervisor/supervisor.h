/* supervisor.h: runs a job's processes, on this machine or on several, and replaces those that die. One in a
 * process: it takes over SIGINT, SIGTERM, SIGHUP, SIGPIPE and SIGCHLD, and reaps every child. */
#ifndef KL_SUPERVISOR_SUPERVISOR_H
#define KL_SUPERVISOR_SUPERVISOR_H

#include <jansson.h>

#include "placement/hosts.h"
#include "proto/message.h"
#include "supervisor/child.h"

typedef struct {
    kl_storage
        *storage;    /* This is the job's folder, by its absolute path. The caller has made and locked it. */
    uint64_t job_id; /* If the folder stops holding this job, every process is killed. */
    kl_strings argv[3];     /* by role */
    uint32_t counts[3];     /* likewise */
    kl_strings environment; /* as in kl_child_start */
    bool own_workers;       /* they are Kilter's: unlabelled, and with nothing to do once the job is done */
    uint64_t chaos_ms;      /* kill a random process this often; 0: never */
    pid_t parent;           /* stop the job if this is no longer our parent; 0: never */

    const kl_hosts *hosts; /* for the workers and servers; NULL: this machine */
    const char *program;   /* Kilter, as it stands in argv */
    const char *store;     /* the masters', or NULL for the embedded one */
    uint64_t timeout_ms;   /* silence after which a process counts as lost */

    kl_log log;
    void *context;
    kl_line_sink *line;
    void (*progress)(void *context, const json_t *status); /* about ten times a second */
} kl_supervision;

typedef struct {
    int signal;           /* that stopped the job, or 0 */
    uint32_t restarts[3]; /* by role */
    int64_t poison_step;  /* of the slot that crashed workers, or 0 */
    uint32_t poison_stride, poison_slot;
} kl_supervised;

/* Returns once no process is left. KL_OK if the job is done, or was stopped by a signal. */
kl_code kl_supervise(const kl_supervision *plan, kl_supervised *out, kl_error *err);

#endif
