/* thread.h: background threads that leave every signal to the program's own. */
#ifndef KL_BASE_THREAD_H
#define KL_BASE_THREAD_H

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* A stack would otherwise be as large as `ulimit -s`, which is often gigabytes on a cluster. This much is
 * what glibc gives a thread under `ulimit -s unlimited`. */
enum { KL_THREAD_STACK_BYTES = 2 << 20 };

/* A zeroed thread has not been started. */
typedef struct {
    pthread_t handle;
    sem_t wake;
    bool started;
    atomic_bool stopping;
} kl_thread;

/* Blocks every signal in this thread, for a new thread or process to inherit. Returns the old mask. */
sigset_t kl_thread_block_signals(void);
kl_code kl_thread_start(kl_thread *thread, void *(*run)(void *), void *context, kl_error *err);
/* The thread itself calls this to wait. It returns false, and early, once the thread is told to stop. */
bool kl_thread_rest(kl_thread *thread, uint32_t ms);
void kl_thread_tell_to_stop(kl_thread *thread);
void kl_thread_join(kl_thread *thread); /* It first tells the thread to stop. */

/* The errors for a pthread_create, and for a fork to run `program`, that failed. They name the limit.
 * If there are too many processes and threads, `err` has EAGAIN. */
kl_code kl_fail_thread(kl_error *err, int os_errno);
kl_code kl_fail_fork(kl_error *err, int os_errno, const char *program);

#endif
