/* config.h: what a master is given, and how its term ends. */
#ifndef KL_MASTER_CONFIG_H
#define KL_MASTER_CONFIG_H

#include "placement/strategy.h"
#include "proto/master_link.h"

/* How the user wants the job run. None of it changes the model. */
typedef struct {
    uint32_t servers;       /* So many servers hold partitions, and any others are spares. */
    bool pins_servers;      /* The user asked for that number, so they get partitions under any strategy. */
    uint32_t usual_servers; /* The default for that number (one for each host), if it exceeds the replicas. */
    kl_strategy strategy;   /* Its rules are borrowed. */
    uint32_t replicas;      /* The number of copies of each partition. 0 means 1. */
    uint32_t workers;       /* A job that is starting waits a moment for this many. */
    uint32_t max_workers;   /* If not 0, a supervised job autoscales between `workers` and this. */
    uint32_t min_workers;   /* With fewer, the job pauses. */
    double verify;          /* The fraction of steps that two workers compute. */
    uint64_t timeout_ms;    /* A member that is silent for this long is lost. */
    uint64_t checkpoint_ms; /* The time between checkpoints. If 0, it follows from what they cost. */
} kl_policy;

/* Its texts must outlive the master. */
typedef struct {
    kl_leader self;
    const char *folder, *host;
    uint32_t pid;
    bool supervised; /* A supervisor replaces this master, and runs as many members as it asks for. */
    kl_policy policy;
} kl_master_config;

/* What the status shows of the master's process, which only the driver knows. */
typedef struct {
    const char *url;   /* The live page's address, or NULL. It must outlive the master. */
    int64_t kept_step; /* The last step whose loss is in the job's history. */
    kl_usage usage;
} kl_process_facts;

typedef enum {
    KL_MASTER_WORKING,
    KL_MASTER_DONE,
    KL_MASTER_STOPPED,
    KL_MASTER_FAILED,
    KL_MASTER_SUPERSEDED, /* Another master has as high a term, or has finished the job. */
    KL_MASTER_HANDED_OVER,
} kl_master_fate;

typedef struct {
    kl_master_fate fate;
    kl_error err;       /* Why it failed. */
    uint32_t term_seen; /* The term that superseded it, if that is known. */
} kl_master_end;

#endif
