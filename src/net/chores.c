/* chores.c: a machine's disk work, with a thread for each chore. libuv's thread pool would do the job, but it
 * aborts the process if one of its four threads cannot be started. */
#include <assert.h>

#include "net/loop_state.h"

static void *run(void *context) {
    kl_chore_runner *runner = context;
    runner->chore->run(runner->chore, runner->loop->disk);
    runner->finished = true;
    kl_loop_wake(runner->loop);
    return NULL;
}

/* With no thread to be had, the loop stands still for the chore, which is slower but gives the same. */
void kl_chores_start(kl_port *port, kl_chore *chore) {
    kl_loop *loop = (kl_loop *)port;
    size_t vacant = 0;
    while (vacant < KL_MOST_CHORES && loop->runners[vacant].chore) vacant++;
    assert(!chore->busy && vacant < KL_MOST_CHORES);
    kl_chore_runner *runner = &loop->runners[vacant];
    *runner = (kl_chore_runner){.loop = loop, .chore = chore};
    chore->busy = true;
    kl_loop_note_activity(loop);
    if (kl_thread_start(&runner->thread, run, runner, &(kl_error){0})) run(runner);
}

static kl_chore *join(kl_chore_runner *runner) {
    kl_chore *chore = runner->chore;
    kl_thread_join(&runner->thread);
    runner->chore = NULL;
    chore->busy = false;
    return chore;
}

void kl_chores_collect(kl_loop *loop) {
    for (size_t i = 0; i < KL_MOST_CHORES && loop->machine; i++) {
        if (!loop->runners[i].chore || !loop->runners[i].finished) continue;
        kl_chore *chore = join(&loop->runners[i]);
        chore->done(chore);
    }
}

void kl_chores_await(kl_loop *loop) {
    for (size_t i = 0; i < KL_MOST_CHORES; i++)
        if (loop->runners[i].chore) join(&loop->runners[i]);
}
