/* master.h: the master of one term, as a state machine. */
#ifndef KL_MASTER_MASTER_H
#define KL_MASTER_MASTER_H

#include <jansson.h>

#include "job/control.h"
#include "monitor/recorder.h"
#include "placement/strategy.h"
#include "proto/master_link.h"

typedef struct kl_master kl_master;

/* How the user wants the job run. None of it changes the model. */
typedef struct {
    uint32_t servers;       /* to hold partitions; more are spares */
    bool pins_servers;      /* that number was asked for: they are never left idle */
    uint32_t usual_servers; /* the default for that number, if above the replicas: one for each host */
    kl_strategy strategy;   /* borrowed */
    uint32_t replicas;      /* copies of each partition; 0 is 1 */
    uint32_t workers;       /* a job that is starting waits a moment for this many */
    uint32_t max_workers;   /* if not 0, a supervised job finds its count from `workers` to this */
    uint32_t min_workers;   /* with fewer, the job pauses */
    double verify;          /* the share of steps that two workers compute */
    uint64_t timeout_ms;    /* of silence, after which a member is lost */
    uint64_t checkpoint_ms; /* between checkpoints; 0: by what they cost */
} kl_policy;

/* Its texts must outlive the master. */
typedef struct {
    kl_leader self;
    const char *folder, *host;
    uint32_t pid;
    bool supervised; /* whoever started it replaces it, and keeps as many members as its status asks for */
    kl_policy policy;
} kl_master_config;

typedef enum {
    KL_MASTER_WORKING,
    KL_MASTER_DONE,
    KL_MASTER_STOPPED,
    KL_MASTER_FAILED,
    KL_MASTER_SUPERSEDED, /* a member has obeyed a term as high as this one, or higher */
    KL_MASTER_HANDED_OVER,
} kl_master_fate;

typedef struct {
    kl_master_fate fate;
    kl_error err;       /* FAILED */
    uint32_t term_seen; /* SUPERSEDED */
} kl_master_end;

/* The highest term of which the folder has a trace: a new master's must be above it, whatever the store says.
 */
kl_code kl_master_last_term(kl_storage *storage, uint32_t *term, kl_error *err);
/* Reads what earlier masters left in the folder. The caller owns *out. */
kl_code kl_master_open(kl_io *io, kl_storage *storage, const kl_master_config *config, kl_master **out,
                       kl_error *err);
void kl_master_close(kl_master *master); /* once its driver has stopped; accepts NULL */
kl_machine *kl_master_machine(kl_master *master);

/* An event: checkpoint if that can be done, and end. */
void kl_master_stop(kl_master *master);
/* An event: the same, but if there is a successor, the job goes on meanwhile and is left to it. */
void kl_master_hand_over(kl_master *master);
/* An event: the job is to have this size from now on. */
void kl_master_scale(kl_master *master, kl_size size);
const kl_master_end *kl_master_outcome(const kl_master *master);
const kl_control *kl_master_control(const kl_master *master);
json_t *kl_master_status(const kl_master *master); /* the caller's; NULL if out of memory */

/* What only the driver knows. */
typedef struct {
    const char *url;   /* of the live page, or NULL; it must outlive the master */
    int64_t kept_step; /* the last whose loss is in the history */
    kl_usage usage;    /* of the master's process */
} kl_process_facts;

/* What the job's history is made from. It is borrowed until the next event. */
kl_history_update kl_master_history_update(kl_master *master, kl_process_facts facts);

#endif
