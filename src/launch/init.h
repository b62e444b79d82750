/* init.h: the duties of PID 1, wherever the launcher runs: it passes signals on, reaps orphans, and leaves
 * nothing behind. It takes over the process's signals, so there is one, on the main thread. */
#ifndef KL_LAUNCH_INIT_H
#define KL_LAUNCH_INIT_H

#include "launch/command_line.h"
#include "launch/descendants.h"

enum { KL_MAX_CHILDREN = 3, KL_MAX_OTHER_FDS = 4 };

#define KL_DEFAULT_GRACE UINT64_MAX

/* Each child leads a session, and so a process group, of its own. */
typedef struct {
    pid_t pid;   /* It is 0 unless the child is running. */
    pid_t group; /* It is 0 once the group is empty. */
    int status;  /* The exit status, as a shell reports it. */
} kl_init_child;

typedef struct {
    kl_init_child children[KL_MAX_CHILDREN];
    int stop_signal; /* The first signal that asked this process to stop. */
    int cancel_fd;   /* It is readable once SIGINT or SIGTERM has come. */
    bool overdue;    /* The grace period ran out for one of the children. */

    uint64_t grace_ms, kill_ms;
    bool told; /* The children have been told to stop. */
    int signal_fd;
    /* These were below this process before it became the launcher, and are left alone. */
    kl_descendants strangers;
} kl_init;

/* `grace_ms` lies between SIGTERM and SIGKILL. By default it is 30 s, but endless when PID 1 is told to stop,
 * since the container's runtime then has a deadline of its own. The caller closes it, also after a failure.
 */
kl_code kl_init_open(kl_init *init, uint64_t grace_ms, kl_error *err);
void kl_init_close(kl_init *init);

/* The code is KL_EINVAL if the program cannot be run. */
kl_code kl_init_start(kl_init *init, size_t child, const kl_command_line *program, kl_error *err);
bool kl_init_has_a_child(const kl_init *init);
/* Sleeps until a signal comes, a child ends, or one of `fds` is readable; a descriptor of -1 is ignored. It
 * then passes signals on, reaps, and kills whatever has outlasted the grace period. */
void kl_init_wait(kl_init *init, const int *fds, size_t fd_count, uint32_t timeout_ms);
/* Sends SIGTERM to the children's groups, unless they have been told, and begins the grace period. */
void kl_init_stop(kl_init *init);
/* Stops all descendants, and waits until they are gone. Those that a child left behind when it exited by
 * itself get 2 s of grace. */
void kl_init_clear(kl_init *init);

#endif
