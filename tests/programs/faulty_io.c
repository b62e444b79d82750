/* faulty_io.c: a library to preload, which makes a call fail or hang, or its process die, at an exact point.
 *
 * Each file NAME.fault in the folder $IO_FAULTS holds "ACTION CALL PID PATTERN". CALL is open, write, fsync,
 * close, rename or read. A close that fails loses the end of what was written, as on a network file system.
 * PATTERN is for the path (a rename's new one), and "socket:*" is any that the main thread writes to. A PID
 * of 0 is any process. ACTION is ENOSPC, EIO, ENOENT, hang or slow, which last as long as the file is there;
 * or kill, which removes it. A fault that strikes makes NAME.fault.struck. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* The fault's action, in `text`, if it is meant for this call. */
static const char *action_of(int folder, const char *name, const char *call, const char *path,
                             char text[512]) {
    int fd = fnmatch("*.fault", name, 0) ? -1 : openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NULL;
    ssize_t size = read(fd, text, 511);
    syscall(SYS_close, fd);
    text[size > 0 ? size : 0] = '\0';
    char *pattern = text;
    const char *action = strsep(&pattern, " "), *meant = strsep(&pattern, " "), *pid = strsep(&pattern, " ");
    if (!pattern || strcmp(meant, call) != 0 || fnmatch(pattern, path, 0)) return NULL;
    return *pid == '0' || strtol(pid, NULL, 10) == getpid() ? action : NULL;
}

/* Gives the error that the call is to fail with, or 0. */
static int strike(int folder, const char *name, const char *action) {
    char mark[NAME_MAX + sizeof ".struck"];
    snprintf(mark, sizeof mark, "%s.struck", name);
    bool kills = !strcmp(action, "kill");
    if (kills && unlinkat(folder, name, 0)) return 0; /* another process was first */
    syscall(SYS_close, openat(folder, mark, O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (kills) kill(getpid(), SIGKILL);
    if (!strcmp(action, "slow")) usleep(2000);
    while (!strcmp(action, "hang") && !faccessat(folder, name, F_OK, 0)) usleep(2000);
    if (!strcmp(action, "ENOENT")) return ENOENT;
    return !strcmp(action, "ENOSPC") ? ENOSPC : !strcmp(action, "EIO") ? EIO : 0;
}

static bool fails(const char *call, const char *path) {
    const char *folder = getenv("IO_FAULTS");
    DIR *faults = folder ? opendir(folder) : NULL;
    int error = 0;
    for (struct dirent *fault; faults && !error && (fault = readdir(faults));) {
        char text[512];
        const char *action = action_of(dirfd(faults), fault->d_name, call, path, text);
        if (action) error = strike(dirfd(faults), fault->d_name, action);
    }
    if (faults) closedir(faults);
    if (error) errno = error;
    return error;
}

/* A server's checkpoint file goes by the name that it will have once it is whole. */
static bool fails_on(const char *call, int fd) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) <= 0) return false;
    if (*path == '/' && !fnmatch("*/server-*.bin.*.tmp", path, 0))
        strstr(strrchr(path, '/'), ".bin")[4] = '\0';
    return (*path == '/' || (*path == 's' && gettid() == getpid())) && fails(call, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's own are reserved */
EXPORTED int fsync(int fd) { return fails_on("fsync", fd) ? -1 : (int)syscall(SYS_fsync, fd); }

EXPORTED int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails("open", path) ? -1 : openat(AT_FDCWD, path, flags, mode);
}

EXPORTED int close(int fd) {
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) != O_WRONLY || !fails_on("close", fd))
        return (int)syscall(SYS_close, fd);
    int error = errno;
    off_t size = lseek(fd, 0, SEEK_CUR);
    if (ftruncate(fd, size / 2) || ftruncate(fd, size)) error = errno;
    syscall(SYS_close, fd);
    errno = error;
    return -1;
}

EXPORTED ssize_t write(int fd, const void *bytes, size_t n) {
    return fails_on("write", fd) ? -1 : syscall(SYS_write, fd, bytes, n);
}

EXPORTED ssize_t writev(int fd, const struct iovec *pieces, int count) {
    return fails_on("write", fd) ? -1 : syscall(SYS_writev, fd, pieces, count);
}

EXPORTED ssize_t pread(int fd, void *bytes, size_t n, off_t offset) {
    return fails_on("read", fd) ? -1 : syscall(SYS_pread64, fd, bytes, n, offset);
}

EXPORTED int rename(const char *from, const char *to) {
    return fails("rename", to) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
