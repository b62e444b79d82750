/* io_tasks.h: runs a machine's I/O tasks, each on a thread of its own. Only the loop's thread may call.
 *
 * libuv's thread pool is not used, because it aborts the process if one of its threads cannot be started. */
#ifndef KL_NET_IO_TASKS_H
#define KL_NET_IO_TASKS_H

#include <uv.h>

#include "base/thread.h"
#include "net/io.h"

enum { KL_MOST_IO_TASKS = 16 }; /* A machine has a fixed few, and runs each at most once at a time. */

typedef struct {
    kl_io_task *task; /* This is NULL while the runner is vacant. */
    kl_storage *storage;
    uv_async_t *wake;
    kl_thread thread;
    atomic_bool finished;
} kl_io_task_runner;

/* Starts the task on a vacant runner, which signals `wake` once it has finished. */
void kl_io_tasks_start(kl_io_task_runner runners[KL_MOST_IO_TASKS], kl_io_task *task, kl_storage *storage,
                       uv_async_t *wake);
/* Calls `done` for each task that has finished. */
void kl_io_tasks_collect(kl_io_task_runner runners[KL_MOST_IO_TASKS]);
/* Waits for all tasks, and calls `done` for none. */
void kl_io_tasks_await(kl_io_task_runner runners[KL_MOST_IO_TASKS]);

#endif
