/* config.h: the settings that a parameter server (server.h) is started with. */
#ifndef KL_PSERVER_CONFIG_H
#define KL_PSERVER_CONFIG_H

#include "proto/master_link.h"
#include "storage/storage.h"

typedef struct kl_pserver kl_pserver;

typedef struct {
    kl_hello hello;         /* Its texts must outlive the server. */
    uint64_t memory_bytes;  /* The budget for parameters and their optimizer state. */
    uint64_t staging_bytes; /* Above this, the server refuses a second gradient for the same slot. */
    size_t batch_bytes;     /* A checkpoint or transfer copies this much at a time. */
    bool shares_memory;     /* All of the job's servers on this host share `memory_bytes`. */
    /* The folder of the job's parent, or NULL to open the one that the spec names. */
    kl_storage *parent_storage;
} kl_pserver_config;

#endif
