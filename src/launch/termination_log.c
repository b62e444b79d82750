#include "launch/termination_log.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/util.h"

static const char *old_text_of(int status) {
    switch (status) {
    case 1: return "General Error";
    case 128 + SIGABRT: return "Program Abort";
    case 128 + SIGFPE: return "Error Arithmetic Operation(Floating Point Exception)";
    case 128 + SIGSEGV: return "Segmentation Fault";
    default: return NULL;
    }
}

static const char *cause_of(int number, kl_exit_context c) {
    if (number == SIGKILL && c.overdue) return ": it did not stop within the grace period";
    if (number == SIGKILL && c.out_of_memory) return ": the container ran out of memory";
    return number == c.forwarded ? ": the launcher was told to stop" : "";
}

kl_termination_log kl_termination_log_of_command(int status, kl_exit_context exit_context) {
    const char *old = old_text_of(status);
    kl_termination_log e = {.status = status, .of_command = true, .overwrites = old};
    int number = status - 128;
    if (old)
        snprintf(e.text, sizeof e.text, "%s", old);
    else if (number > 0 && number <= SIGRTMAX)
        snprintf(e.text, sizeof e.text, "%s (signal %d)%s", strsignal(number), number,
                 cause_of(number, exit_context));
    else if (status)
        snprintf(e.text, sizeof e.text, "Exit status %d%s", status,
                 status == 127   ? ": a command was not found"
                 : status == 126 ? ": a command could not be run"
                                 : "");
    return e;
}

kl_code kl_termination_log_write(const kl_termination_log *termination, const char *path, kl_error *err) {
    if (!*termination->text) return KL_OK;
    int flags = O_WRONLY | O_CLOEXEC | (path ? O_CREAT : 0) | (termination->overwrites ? O_TRUNC : O_APPEND);
    const char *name = path ? path : "/dev/termination-log";
    int fd = open(name, flags, 0666);
    if (fd < 0 && !path && errno == ENOENT) return KL_OK;
    kl_code rc = fd < 0 || dprintf(fd, "%s\n", termination->text) < 0
                     ? kl_fail(err, KL_EIO, errno, "write %s", name)
                     : KL_OK;
    if (fd >= 0) close(fd);
    return rc;
}

uint64_t kl_memory_kills(void) {
    static const char *const paths[] = {"/sys/fs/cgroup/memory.events",
                                        "/sys/fs/cgroup/memory/memory.oom_control"};
    uint64_t kills = 0;
    for (size_t i = 0; i < KL_COUNT(paths); i++)
        kills += strtoull(kl_fs_find_line(paths[i], "oom_kill ").text, NULL, 10);
    return kills;
}
