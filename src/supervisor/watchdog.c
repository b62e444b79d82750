#include "supervisor/watchdog.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/thread.h"

enum { MOST_GROUPS = 8192 };

/* In a fork of a process that may have threads, so only system calls. */
static void keep(int fd) {
    static pid_t groups[MOST_GROUPS];
    size_t count = 0;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    setpgid(0, 0);
    prctl(PR_SET_NAME, "kilter-keeper");
    dup2(fd, 0);
    if (syscall(SYS_close_range, 1U, ~0U, 0))
        for (int other = 1; other < 4096; other++) close(other);
    for (pid_t group; recv(0, &group, sizeof group, 0) == sizeof group;) {
        if (group > 0 && count < MOST_GROUPS) groups[count++] = group;
        for (size_t i = 0; group < 0 && i < count; i++)
            if (groups[i] == -group) groups[i] = groups[--count];
    }
    while (count) kill(-groups[--count], SIGKILL);
    _exit(0);
}

kl_code kl_watchdog_start(kl_watchdog *watchdog, kl_error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return kl_fail(err, KL_EIO, errno, "make a socket pair");
    pid_t pid = fork();
    if (!pid) keep(ends[0]);
    int cause = errno;
    close(ends[0]);
    if (pid < 0) {
        close(ends[1]);
        return kl_fail_fork(err, cause, "a process");
    }
    *watchdog = (kl_watchdog){pid, ends[1]};
    return KL_OK;
}

void kl_watchdog_watch(const kl_watchdog *watchdog, pid_t group) {
    send(watchdog->fd, &group, sizeof group, MSG_NOSIGNAL | MSG_DONTWAIT);
}
void kl_watchdog_forget(const kl_watchdog *watchdog, pid_t group) { kl_watchdog_watch(watchdog, -group); }

void kl_watchdog_dismiss(kl_watchdog *watchdog) {
    if (watchdog->pid) close(watchdog->fd);
    *watchdog = (kl_watchdog){.fd = -1};
}
