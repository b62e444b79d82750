/* io_tasks.c: a machine's disk work, with a thread for each I/O task. libuv's thread pool would do the job,
 * but it aborts the process if one of its four threads cannot be started. */
#include <assert.h>

#include "net/loop_state.h"

static void *run(void *context) {
    kl_io_task_runner *runner = context;
    runner->io_task->run(runner->io_task, runner->loop->storage);
    runner->finished = true;
    kl_loop_wake(runner->loop);
    return NULL;
}

/* With no thread to be had, the loop stands still for the I/O task, which is slower but gives the same. */
void kl_io_tasks_start(kl_io *port, kl_io_task *io_task) {
    kl_loop *loop = (kl_loop *)port;
    size_t vacant = 0;
    while (vacant < KL_MOST_IO_TASKS && loop->runners[vacant].io_task) vacant++;
    assert(!io_task->busy && vacant < KL_MOST_IO_TASKS);
    kl_io_task_runner *runner = &loop->runners[vacant];
    *runner = (kl_io_task_runner){.loop = loop, .io_task = io_task};
    io_task->busy = true;
    kl_loop_note_activity(loop);
    if (kl_thread_start(&runner->thread, run, runner, &(kl_error){0})) run(runner);
}

static kl_io_task *join(kl_io_task_runner *runner) {
    kl_io_task *io_task = runner->io_task;
    kl_thread_join(&runner->thread);
    runner->io_task = NULL;
    io_task->busy = false;
    return io_task;
}

void kl_io_tasks_collect(kl_loop *loop) {
    for (size_t i = 0; i < KL_MOST_IO_TASKS && loop->machine; i++) {
        if (!loop->runners[i].io_task || !loop->runners[i].finished) continue;
        kl_io_task *io_task = join(&loop->runners[i]);
        io_task->done(io_task);
    }
}

void kl_io_tasks_await(kl_loop *loop) {
    for (size_t i = 0; i < KL_MOST_IO_TASKS; i++)
        if (loop->runners[i].io_task) join(&loop->runners[i]);
}
