/* process.h: starts child processes and reaps them. No other code forks, executes or waits.
 *
 * Any thread may start a child, and that thread must be the one to reap it. A status is as waitpid gives it.
 */
#ifndef KL_BASE_PROCESS_H
#define KL_BASE_PROCESS_H

#include <sys/types.h>

#include "base/error.h"
#include "base/util.h"

/* As one of `streams`, it stands for /dev/null. */
enum { KL_NULL_STREAM = -1 };

/* Everything is borrowed for the call. Only `argv` is required. */
typedef struct {
    char *const *argv;
    const char *program; /* The file to run, if it is not argv[0]. Either is looked for on our PATH. */
    /* The child has our environment with these changes, each NAME=VALUE to set or NAME to unset. The last
     * change of a name wins. */
    const kl_strings *changes;
    const char *folder; /* The child's working folder, if it is not ours. */
    int streams[3];     /* The descriptors of its standard input, output and error. 0 leaves it ours. */
    enum { KL_OUR_GROUP, KL_OWN_GROUP, KL_OWN_SESSION } group;
    bool dies_with_us; /* The kernel kills the child when the calling thread ends. */
    /* It runs in the child before exec, while the child still shares our memory, so it may only make system
     * calls. */
    void (*before_exec)(const void *context);
    const void *context;
} kl_process_options;

/* Returns once the child runs its program, with no signal blocked. It ignores the signals that we ignore,
 * except SIGINT, SIGTERM, SIGCHLD and SIGPIPE. The code is KL_EINVAL, with `os_errno` set, if the program
 * cannot be run. *pid is then that of a child that has already been reaped, and 0 after any other failure. */
kl_code kl_process_spawn(const kl_process_options *options, pid_t *pid, kl_error *err);
/* Runs a function in a copy of this process, with all signals blocked. Since we may have threads, it may only
 * make system calls. The child exits when it returns. */
kl_code kl_process_fork(void (*run)(int argument), int argument, pid_t *pid, kl_error *err);
/* Returns whether kl_process_spawn would find a program of this name. */
bool kl_is_runnable(const char *name);
/* Closes *fd unless it is -1, and sets it to -1. */
void kl_close_fd(int *fd);

/* From now on, a descendant whose parent dies becomes our child, as it would that of PID 1. */
void kl_process_adopt_orphans(void);
/* Returns a child that has exited, or 0. It is not reaped, so the number of its process group cannot be
 * reused yet, and the caller can still kill that group safely. */
pid_t kl_process_find_exited(void);
/* Waits for the child to exit, reaps it, and returns its status. */
int kl_process_reap(pid_t pid);
/* Reaps that child, or any if `pid` is -1, and returns its pid. Returns 0 if it is still running, and -1 if
 * there is no such child. `status` may be NULL. */
pid_t kl_process_try_reap(pid_t pid, int *status);
/* Reaps until no child is left, but for at most two seconds: one may have escaped the caller's signals. */
void kl_process_reap_all(void);
/* Returns the signal that holds the child stopped, or 0. `pid` may be 0. */
int kl_process_stopped_by(pid_t pid);

#endif
