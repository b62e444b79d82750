/* embedded_server.h: the parameter server that a worker runs on a second thread, when the strategy places
 * partitions with the workers. Only the worker's thread may call. */
#ifndef KL_CLIENT_EMBEDDED_SERVER_H
#define KL_CLIENT_EMBEDDED_SERVER_H

#include "base/fs.h"
#include "base/thread.h"
#include "proto/master_link.h"
#include "pserver/process.h"

/* Start with it zeroed. */
typedef struct {
    kl_thread thread;
    kl_pserver_options options;
    kl_path folder;
    atomic_bool draining, ready, ended;
    /* Once `ended` is set, this names the process limit that stopped the server, if one did. */
    kl_error failure;
} kl_embedded_server;

/* `store` must outlive the server. `worker` is the link of a worker that has a master. */
kl_code kl_embedded_server_start(kl_embedded_server *server, const char *store, const char *folder,
                                 const kl_link *worker, kl_error *err);
/* Blocks until the server's partitions have moved elsewhere, or no master is left to move them. */
void kl_embedded_server_hand_over(kl_embedded_server *server);
void kl_embedded_server_stop(kl_embedded_server *server);

#endif
