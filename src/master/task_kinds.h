/* task_kinds.h: how the master treats each kind of task that it leases. What follows when a task's slots are
 * all done is in master.c, as only that file changes the phase. */
#ifndef KL_MASTER_TASK_KINDS_H
#define KL_MASTER_TASK_KINDS_H

#include "base/fs.h"
#include "proto/message.h"

/* How a lease is found to be late. */
typedef enum {
    KL_LATE_BY_PACE,     /* It takes much longer than slots usually do. */
    KL_LATE_BY_TIMEOUT,  /* It takes several timeouts. */
    KL_LATE_BY_IDLENESS, /* It runs code that may write files, so it is repeated only if it seems to hang. */
} kl_lateness;

typedef struct {
    const char *purpose; /* This completes "waiting for a worker, ...". */
    const char *name;    /* What messages call one such task. */
    bool is_numbered;    /* The number of its step follows the name. */
    kl_lateness lateness;
    /* Each slot goes to the next idle worker. Fixed shares would leave out a worker that was busy for a
     * moment when a long task began. */
    bool is_dealt_singly;
} kl_task_kind_row;

extern const kl_task_kind_row kl_task_kinds[KL_WORK_KINDS];

kl_path kl_task_name(kl_work work, int64_t step);

#endif
