#include "net/io_tasks.h"

#include <assert.h>

static void *run(void *context) {
    kl_io_task_runner *runner = context;
    runner->task->run(runner->task, runner->storage);
    runner->finished = true;
    uv_async_send(runner->wake);
    return NULL;
}

void kl_io_tasks_start(kl_io_task_runner runners[KL_MOST_IO_TASKS], kl_io_task *task, kl_storage *storage,
                       uv_async_t *wake) {
    size_t vacant = 0;
    while (vacant < KL_MOST_IO_TASKS && runners[vacant].task) vacant++;
    assert(!task->busy && vacant < KL_MOST_IO_TASKS);
    kl_io_task_runner *runner = &runners[vacant];
    *runner = (kl_io_task_runner){.task = task, .storage = storage, .wake = wake};
    task->busy = true;
    /* If no thread can be started, the task blocks the loop. That is slower, but the result is the same. */
    if (kl_thread_start(&runner->thread, run, runner, &(kl_error){0})) run(runner);
}

static kl_io_task *join(kl_io_task_runner *runner) {
    kl_io_task *task = runner->task;
    kl_thread_join(&runner->thread);
    runner->task = NULL;
    task->busy = false;
    return task;
}

void kl_io_tasks_collect(kl_io_task_runner runners[KL_MOST_IO_TASKS]) {
    for (size_t i = 0; i < KL_MOST_IO_TASKS; i++) {
        if (!runners[i].task || !runners[i].finished) continue;
        kl_io_task *task = join(&runners[i]);
        task->done(task);
    }
}

void kl_io_tasks_await(kl_io_task_runner runners[KL_MOST_IO_TASKS]) {
    for (size_t i = 0; i < KL_MOST_IO_TASKS; i++)
        if (runners[i].task) join(&runners[i]);
}
