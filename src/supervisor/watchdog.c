#include "supervisor/watchdog.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/process.h"

enum { MOST_GROUPS = 8192 };

/* This is the watchdog's process. It receives the number of a group to watch, or its negative to forget it,
 * until the socket closes. It holds no other descriptor, or it would keep the supervisor's pipes open. */
static void guard_groups(int fd) {
    static pid_t groups[MOST_GROUPS];
    size_t count = 0;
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
}

kl_code kl_watchdog_start(kl_watchdog *watchdog, kl_error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return kl_fail(err, KL_EIO, errno, "make a socket pair");
    pid_t pid;
    kl_code rc = kl_process_fork(guard_groups, ends[0], &pid, err);
    close(ends[0]);
    if (rc)
        close(ends[1]);
    else
        *watchdog = (kl_watchdog){pid, ends[1]};
    return rc;
}

void kl_watchdog_watch(const kl_watchdog *watchdog, pid_t group) {
    send(watchdog->fd, &group, sizeof group, MSG_NOSIGNAL | MSG_DONTWAIT);
}
void kl_watchdog_forget(const kl_watchdog *watchdog, pid_t group) { kl_watchdog_watch(watchdog, -group); }

void kl_watchdog_dismiss(kl_watchdog *watchdog) {
    if (watchdog->pid) close(watchdog->fd);
    *watchdog = (kl_watchdog){.fd = -1};
}
