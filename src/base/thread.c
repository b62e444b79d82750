#include "base/thread.h"

#include <errno.h>
#include <time.h>

#include "base/rlimits.h"

enum { GUARD_BYTES = 64 << 10 }; /* The largest page that glibc may put below a stack. */

static kl_code fail_for_count(kl_error *err, const char *what) {
    kl_error_set(err, KL_EIO, 0, "start %s: too many processes and threads%s", what,
                 kl_rlimit_process_remedy().text);
    err->os_errno = EAGAIN;
    return KL_EIO;
}

/* pthread_create gives EAGAIN both when there are too many threads and when it cannot map a stack. */
kl_code kl_fail_thread(kl_error *err, int os_errno) {
    if (os_errno != EAGAIN) return kl_fail(err, KL_EIO, os_errno, "start a thread");
    if (kl_rlimit_has_room(KL_THREAD_STACK_BYTES + GUARD_BYTES)) return fail_for_count(err, "a thread");
    return kl_fail(err, KL_ENOMEM, ENOMEM, "start a thread");
}

kl_code kl_fail_fork(kl_error *err, int os_errno, const char *program) {
    if (os_errno == EAGAIN) return fail_for_count(err, program);
    return kl_fail(err, KL_EIO, os_errno, "start %s", program);
}

sigset_t kl_thread_block_signals(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    return before;
}

kl_code kl_thread_start(kl_thread *thread, void *(*run)(void *), void *context, kl_error *err) {
    sem_init(&thread->wake, 0, 0);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, KL_THREAD_STACK_BYTES);
    sigset_t before = kl_thread_block_signals();
    int problem = pthread_create(&thread->handle, &attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    thread->started = !problem;
    return problem ? kl_fail_thread(err, problem) : KL_OK;
}

bool kl_thread_rest(kl_thread *thread, uint32_t ms) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    long ns = until.tv_nsec + (long)(ms % 1000) * 1000000;
    until = (struct timespec){until.tv_sec + ms / 1000 + ns / 1000000000, ns % 1000000000};
    if (!thread->stopping) sem_clockwait(&thread->wake, CLOCK_MONOTONIC, &until);
    return !thread->stopping;
}

void kl_thread_tell_to_stop(kl_thread *thread) {
    thread->stopping = true;
    if (thread->started) sem_post(&thread->wake);
}

void kl_thread_join(kl_thread *thread) {
    kl_thread_tell_to_stop(thread);
    if (thread->started) pthread_join(thread->handle, NULL);
    thread->started = false;
}
