/* task_state.h: the progress of a pass over the tasks. It does no I/O and reads no clock.
 *
 * Tasks are handed out in order, so all below `next` are done or discarded, except for the few that are
 * `open`. The state therefore grows with the number of trainers, and not with the number of tasks. */
#ifndef KL_COMPAT_QUEUE_TASK_STATE_H
#define KL_COMPAT_QUEUE_TASK_STATE_H

#include <jansson.h>
#include <stdint.h>

#include "base/util.h"
#include "compat/queue/rerun_detection.h"

/* Returned tasks wait behind the fresh ones, unless there are this many. */
enum { KL_MAX_RETURNED_TASKS = 256 };

typedef struct {
    uint64_t task;
    uint32_t failures;
    uint64_t holder, ticket; /* A task with no holder has been returned, and must be done again. */
} kl_open_task;

/* A zeroed one has no tasks. */
typedef struct {
    uint64_t count, next;
    uint32_t pass;
    KL_LIST(kl_open_task) open;
    uint64_t discarded, discarded_before; /* These count this pass's discarded tasks, and the last one's. */
    uint64_t saver;                       /* This trainer may save the model. It is 0 if none may. */
    uint32_t saver_ms;                    /* That right was granted for this long. */
    kl_queue_run run;
} kl_tasks;

void kl_tasks_free(kl_tasks *tasks); /* Leaves it zeroed. */

/* Both borrow the task until the next change. They return NULL if there is none, or if out of memory. */
kl_open_task *kl_tasks_held_by(const kl_tasks *tasks, uint64_t holder);
kl_open_task *kl_tasks_take(kl_tasks *tasks, uint64_t holder, uint64_t ticket);

/* These end a holder's attempt. The next pass begins as soon as no task is left, whatever ended the last. */
void kl_tasks_finish(kl_tasks *tasks, kl_open_task *task);
void kl_tasks_return(kl_tasks *tasks, kl_open_task *task);
/* Returns false if that was one failure too many. The task is then discarded until the next pass. */
bool kl_tasks_fail(kl_tasks *tasks, kl_open_task *task, uint32_t failure_limit);

json_t *kl_tasks_to_json(const kl_tasks *tasks); /* Returns NULL if out of memory. */
bool kl_tasks_from_json(json_t *json, kl_tasks *out);

#endif
