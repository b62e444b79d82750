#include "job/launch.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/system.h"

#define LIFELINE_VARIABLE "KILTER_LIFELINE"

bool kl_lifeline_tie(int fd, pid_t group) {
    return !fcntl(fd, F_SETOWN, -group) && !fcntl(fd, F_SETSIG, SIGKILL) && !fcntl(fd, F_SETFL, O_ASYNC);
}

/* A wrapper may take the environment to another machine or container, where a pid means something else. */
static kl_path pid_space(void) {
    struct stat space = {0};
    (void)stat("/proc/self/ns/pid", &space);
    return kl_path_of(" %ju %s", (uintmax_t)space.st_ino, kl_this_host().text);
}

kl_path kl_lifeline_variable(int fd) {
    struct stat line = {0};
    (void)fstat(fd, &line);
    return kl_path_of(LIFELINE_VARIABLE "=%d %d %ju%s", getpid(), fd, (uintmax_t)line.st_ino,
                      pid_space().text);
}

/* The pipe is opened through /proc, because many wrappers close the descriptors that they inherit. It stays
 * open for as long as the process lives. */
void kl_lifeline_join(void) {
    static atomic_flag joined = ATOMIC_FLAG_INIT;
    const char *text = kl_environment(LIFELINE_VARIABLE);
    if (!text || atomic_flag_test_and_set(&joined)) return;
    char *rest;
    long holder = strtol(text, &rest, 10), number = strtol(rest, &rest, 10);
    uintmax_t inode = strtoumax(rest, &rest, 10);
    if (holder <= 0 || strcmp(rest, pid_space().text) != 0) return;
    kl_path path = kl_path_of("/proc/%ld/fd/%ld", holder, number);
    struct stat line;
    if (!kl_process_is_alive((uint32_t)holder)) kill(0, SIGKILL);
    if (stat(path.text, &line) || !S_ISFIFO(line.st_mode) || line.st_ino != inode) return;
    int fd = open(path.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && !kl_lifeline_tie(fd, getpgrp())) close(fd);
}

kl_path kl_finish_mark_path(const char *folder, uint64_t launch) {
    return kl_path_of("%s/logs/finished-%016" PRIx64, folder, launch);
}

/* A failure is safe to ignore: a supervisor ends no worker unless another has left its mark. */
void kl_finish_mark_leave(const char *folder) {
    if (!kl_this_launch()) return;
    int fd = open(kl_finish_mark_path(folder, kl_this_launch()).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0) close(fd);
}
