/* config.h: the settings that a parameter server (server.h) is started with. */
#ifndef KL_PSERVER_CONFIG_H
#define KL_PSERVER_CONFIG_H

#include "proto/master_link.h"

typedef struct kl_pserver kl_pserver;

typedef struct {
    kl_hello hello;         /* its texts must outlive the server */
    uint64_t memory_bytes;  /* for parameters and their optimizer state */
    uint64_t staging_bytes; /* above this, an attempt that overlaps a staged one is turned away */
    size_t batch_bytes;     /* of a checkpoint or a move, copied at a time */
    bool shares_memory;     /* `memory_bytes` is for all of the job's servers on this host */
} kl_pserver_config;

#endif
