/* server.h: a parameter server, as a state machine. */
#ifndef KL_PSERVER_SERVER_H
#define KL_PSERVER_SERVER_H

#include "proto/master_link.h"

typedef struct kl_pserver kl_pserver;

typedef struct {
    kl_hello hello;         /* its texts must outlive the server */
    uint64_t memory_bytes;  /* for parameters and their optimizer state */
    uint64_t staging_bytes; /* above this, an attempt that overlaps a staged one is turned away */
    size_t batch_bytes;     /* of a checkpoint or a move, copied at a time */
    bool shares_memory;     /* `memory_bytes` is for all of the job's servers on this host */
} kl_pserver_config;

/* NULL if out of memory. */
kl_pserver *kl_pserver_new(kl_io *io, const kl_pserver_config *config);
void kl_pserver_free(kl_pserver *server); /* once its driver has stopped; accepts NULL */
kl_machine *kl_pserver_machine(kl_pserver *server);
/* Its `ended` says when to stop. */
kl_link *kl_pserver_link(kl_pserver *server);
/* An event: hand the partitions over, and leave. */
void kl_pserver_drain(kl_pserver *server);
/* An event: the store names this leader. */
void kl_pserver_follow(kl_pserver *server, const kl_leader *leader);

#endif
