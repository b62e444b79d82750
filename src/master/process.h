/* process.h: a master as a process: it stands by until it wins the election, then drives its machine. */
#ifndef KL_MASTER_PROCESS_H
#define KL_MASTER_PROCESS_H

#include <signal.h>
#include <stdatomic.h>

#include "master/master.h"

typedef struct {
    const char *store, *folder;     /* `store` may be NULL */
    const char *listen, *advertise; /* as in kl_loop_listen */
    kl_policy policy;
    const volatile sig_atomic_t *stop; /* once nonzero: checkpoint, and return. SIGTERM hands the job over */
    atomic_bool *ready;                /* set while it leads or stands by */
    const char *url;                   /* of the live page, or NULL */
    kl_log log;
} kl_master_options;

/* Returns once the job is done, has failed, or was told to stop. */
kl_code kl_master_serve(const kl_master_options *options, kl_error *err);

#endif
