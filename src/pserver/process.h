/* process.h: runs a parameter server (server.h) on real sockets, and finds its master through the store. */
#ifndef KL_PSERVER_PROCESS_H
#define KL_PSERVER_PROCESS_H

#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"

/* This has the value of --server-memory, and so reaches the servers that run inside workers too. */
#define KL_SERVER_MEMORY_VARIABLE "KILTER_SERVER_MEMORY"

typedef struct {
    const char *store, *folder;     /* One of the two may be NULL. */
    const char *listen, *advertise; /* See kl_loop_listen. */
    /* If this is 0, the variable decides, or else the server takes a share of this host's default. */
    uint64_t memory_bytes;
    uint64_t host_worker;     /* See kl_hello. */
    const atomic_bool *quit;  /* Once this is set, the server returns at once. It may be NULL. */
    const atomic_bool *drain; /* This is like `stop`, but for another thread to set. It may be NULL. */
    /* Once this is nonzero, the server hands its partitions over and returns. */
    const volatile sig_atomic_t *stop;
    atomic_bool *ready; /* The server sets this while it has a master. */
    kl_log log;
} kl_pserver_options;

/* Returns once the job is done, or has failed, or has no use for this server. */
kl_code kl_pserver_serve(const kl_pserver_options *options, kl_error *err);

#endif
