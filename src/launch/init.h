/* init.h: the duties of PID 1, wherever the launcher runs: it passes signals on, reaps orphans, and leaves
 * nothing behind. It takes over the process's signals, so there is one, on the main thread. */
#ifndef KL_LAUNCH_INIT_H
#define KL_LAUNCH_INIT_H

#include "launch/command_line.h"
#include "launch/descendants.h"

enum { KL_MAX_CHILDREN = 3, KL_MAX_OTHER_FDS = 4 };

#define KL_DEFAULT_GRACE UINT64_MAX

/* Each leads a session, and so a process group, of its own. */
typedef struct {
    pid_t pid;   /* 0: not running */
    pid_t group; /* 0 once that is empty */
    int status;  /* as a shell reports it, once it has ended */
} kl_init_child;

typedef struct {
    kl_init_child children[KL_MAX_CHILDREN];
    int stop_signal; /* the first that asked this process to stop */
    int cancel_fd;   /* readable from SIGINT or SIGTERM on */
    bool overdue;    /* the grace period ran out for one of the children */

    uint64_t grace_ms, kill_ms;
    bool told; /* to stop */
    int signal_fd;
    kl_descendants strangers; /* were below this process before it became the launcher */
} kl_init;

/* `grace_ms` lies between SIGTERM and SIGKILL. By default it is 30 s, but endless when PID 1 is told to stop,
 * since the container's runtime then has a deadline of its own. The caller closes it, also after a failure.
 */
kl_code kl_init_open(kl_init *init, uint64_t grace_ms, kl_error *err);
void kl_init_close(kl_init *init);

/* KL_EINVAL if the program cannot be run. */
kl_code kl_init_start(kl_init *init, size_t child, const kl_command_line *program, kl_error *err);
bool kl_init_has_a_child(const kl_init *init);
/* Sleeps until a signal comes, a child ends, or one of `fds` is readable (-1: never), and does what is due.
 */
void kl_init_wait(kl_init *init, const int *fds, size_t fd_count, uint32_t timeout_ms);
/* Sends SIGTERM to the children's groups, unless they have been told, and begins the grace period. */
void kl_init_stop(kl_init *init);
/* Stops all descendants, and waits until they are gone. What a child left behind unasked gets 2 s. */
void kl_init_clear(kl_init *init);

#endif
