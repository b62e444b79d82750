/* embedded_server.h: the server that a worker runs on a thread of its own, where the strategy puts partitions
 * with the workers. */
#ifndef KL_CLIENT_EMBEDDED_SERVER_H
#define KL_CLIENT_EMBEDDED_SERVER_H

#include "base/fs.h"
#include "base/thread.h"
#include "proto/master_link.h"
#include "pserver/process.h"

/* Zeroed is not started. */
typedef struct {
    kl_thread thread;
    kl_pserver_options options;
    kl_path folder;
    atomic_bool draining, ready, ended;
    kl_error failure; /* Once it has ended: the limit of the process that it reached, if any. */
} kl_embedded_server;

/* `store` must outlive it. `worker` is the link of a worker that has a master. */
kl_code kl_embedded_server_start(kl_embedded_server *embedded_server, const char *store, const char *folder,
                                 const kl_link *worker, kl_error *err);
/* Returns once its partitions are elsewhere, or no master is left to move them. */
void kl_embedded_server_hand_over(kl_embedded_server *embedded_server);
void kl_embedded_server_stop(kl_embedded_server *embedded_server);

#endif
