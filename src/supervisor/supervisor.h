/* supervisor.h: runs a job's processes, on this machine or on several, and replaces those that die.
 *
 * A process can have only one supervisor, on its main thread: it takes over SIGINT, SIGTERM, SIGHUP, SIGPIPE
 * and SIGCHLD, and reaps every child. */
#ifndef KL_SUPERVISOR_SUPERVISOR_H
#define KL_SUPERVISOR_SUPERVISOR_H

#include "job/control.h"
#include "supervisor/config.h"

typedef struct {
    int signal;            /* The signal that stopped the job, or 0. */
    uint32_t restarts[3];  /* How many processes of each kl_role were replaced. */
    kl_poison_slot poison; /* The slot that failed the job, if one did. */
} kl_supervised;

/* Returns once no process is left. The code is KL_OK if the job is done, or was stopped by a signal. */
kl_code kl_supervise(const kl_supervision *plan, kl_supervised *out, kl_error *err);

#endif
