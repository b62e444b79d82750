#include "base/restart_state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/system_info.h"

enum { MOST_BYTES = 16 << 10 };

kl_code kl_restart_state_open(kl_restart_state *restart_state, kl_error *err) {
    restart_state->fd = memfd_create("kilter-memo", MFD_CLOEXEC);
    if (restart_state->fd < 0) return kl_fail(err, KL_EIO, errno, "make a file in memory");
    snprintf(restart_state->path, sizeof restart_state->path, "/proc/%d/fd/%d", getpid(), restart_state->fd);
    return KL_OK;
}

void kl_restart_state_close(kl_restart_state *restart_state) {
    if (*restart_state->path) close(restart_state->fd);
    *restart_state = (kl_restart_state){0};
}

/* Only a file in memory has seals, so a stale path leads to no other file. */
static int open_restart_state(void) {
    const char *path = kl_environment(KL_RESTART_STATE_VARIABLE);
    int fd = path ? open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    if (fd < 0 || fcntl(fd, F_GET_SEALS) >= 0) return fd;
    close(fd);
    return -1;
}

/* The end of a longer, earlier state may follow in the file. */
json_t *kl_restart_state_read(void) {
    char text[MOST_BYTES];
    int fd = open_restart_state();
    if (fd < 0) return NULL;
    ssize_t got = read(fd, text, sizeof text);
    close(fd);
    return got > 0 ? json_loadb(text, (size_t)got, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
}

void kl_restart_state_write(json_t *note) {
    char text[MOST_BYTES];
    int fd = open_restart_state();
    size_t size = fd >= 0 && note ? json_dumpb(note, text, sizeof text, JSON_COMPACT) : 0;
    while (size && size <= sizeof text && pwrite(fd, text, size, 0) < 0 && errno == EINTR) continue;
    if (fd >= 0) close(fd);
    json_decref(note);
}
