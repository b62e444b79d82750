/* process.h: a master as a process. It stands by until it wins the election, then drives the state machine.
 */
#ifndef KL_MASTER_PROCESS_H
#define KL_MASTER_PROCESS_H

#include <signal.h>
#include <stdatomic.h>

#include "master/master.h"

typedef struct {
    const char *store, *folder;     /* `store` may be NULL. */
    const char *listen, *advertise; /* These are as in kl_loop_listen. */
    kl_policy policy;
    const volatile sig_atomic_t
        *stop;          /* A signal's number: SIGTERM hands the job over, and others stop it. */
    atomic_bool *ready; /* It is set while the process leads or stands by. */
    const char *url;    /* The live page's address, or NULL. */
    kl_log log;
} kl_master_options;

/* Returns once the job is done, has failed, or was told to stop. */
kl_code kl_master_serve(const kl_master_options *options, kl_error *err);

#endif
