#include "base/thread.h"

#include <errno.h>
#include <signal.h>
#include <time.h>

#include "base/rlimits.h"

static bool has_room_for_a_stack(void) {
    pthread_attr_t defaults;
    size_t stack_bytes = 0, guard_bytes = 0;
    if (pthread_getattr_default_np(&defaults)) return false;
    pthread_attr_getstacksize(&defaults, &stack_bytes);
    pthread_attr_getguardsize(&defaults, &guard_bytes);
    pthread_attr_destroy(&defaults);
    return kl_rlimit_has_room(stack_bytes + guard_bytes);
}

/* pthread_create gives EAGAIN both when there are too many threads and when it cannot map a stack. */
kl_code kl_fail_thread(kl_error *err, int os_errno) {
    if (os_errno != EAGAIN) return kl_fail(err, KL_EIO, os_errno, "start a thread");
    if (!has_room_for_a_stack()) return kl_fail(err, KL_ENOMEM, ENOMEM, "start a thread");
    return kl_fail(err, KL_EIO, 0, "start a thread: too many processes and threads%s",
                   kl_rlimit_process_remedy().text);
}

kl_code kl_fail_fork(kl_error *err, int os_errno, const char *program) {
    if (os_errno != EAGAIN) return kl_fail(err, KL_EIO, os_errno, "start %s", program);
    return kl_fail(err, KL_EIO, 0, "start %s: too many processes and threads%s", program,
                   kl_rlimit_process_remedy().text);
}

kl_code kl_thread_start(kl_thread *thread, void *(*run)(void *), void *context, kl_error *err) {
    sigset_t all, before;
    sigfillset(&all);
    sem_init(&thread->wake, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int problem = pthread_create(&thread->handle, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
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
