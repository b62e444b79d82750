/* process.h: a parameter server as a process: its machine, on real sockets and the store. */
#ifndef KL_PSERVER_PROCESS_H
#define KL_PSERVER_PROCESS_H

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* --server-memory, also for the servers that run in workers. */
#define KL_SERVER_MEMORY_VARIABLE "KILTER_SERVER_MEMORY"

typedef struct {
    const char *store, *folder;        /* one may be NULL */
    const char *listen, *advertise;    /* as in kl_loop_listen */
    uint64_t memory_bytes;             /* 0: the variable's, else a share of the default for this host */
    uint64_t host_worker;              /* as in kl_hello */
    const atomic_bool *quit;           /* may be NULL. Once set: return at once */
    const atomic_bool *drain;          /* may be NULL. Like `stop`, for another thread to set */
    const volatile sig_atomic_t *stop; /* once nonzero: hand the partitions over, and return */
    atomic_bool *ready;                /* set while it has a master */
    kl_log log;
} kl_pserver_options;

/* Returns once the job is done, or has failed, or has no use for this server. */
kl_code kl_pserver_serve(const kl_pserver_options *options, kl_error *err);

#endif
