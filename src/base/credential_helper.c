#include "base/credential_helper.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { UNATTENDED_S = 60, INTERACTIVE_S = 300, MAX_OUTPUT_BYTES = 1 << 20, COMPLAINT_BYTES = 500 };

typedef struct {
    bool interactive;
    pid_t pid;
    int pipes[2][2]; /* They carry its standard output and error. */
    kl_buf written[2];
} helper_process;

static kl_code start(helper_process *self, kl_process_options options, kl_error *err) {
    if (pipe2(self->pipes[0], O_CLOEXEC) || pipe2(self->pipes[1], O_CLOEXEC))
        return kl_fail(err, KL_EIO, errno, "make a pipe");
    options.streams[STDOUT_FILENO] = self->pipes[0][1];
    if (!self->interactive) {
        options.streams[STDIN_FILENO] = KL_NULL_STREAM;
        options.streams[STDERR_FILENO] = self->pipes[1][1];
        options.group = KL_OWN_GROUP;
    }
    kl_code rc = kl_process_spawn(&options, &self->pid, err);
    for (size_t i = 0; i < KL_COUNT(self->pipes); i++) kl_close_fd(&self->pipes[i][1]);
    return rc == KL_EINVAL ? kl_fail(err, rc, err->os_errno, "start it") : rc;
}

/* Takes what has been written, for as long as more comes within wait_ms. */
static kl_code collect(helper_process *self, int cancel_fd, int wait_ms, kl_error *err) {
    for (;; wait_ms = 0) {
        struct pollfd fds[] = {
            {self->pipes[0][0], POLLIN, 0}, {self->pipes[1][0], POLLIN, 0}, {cancel_fd, POLLIN, 0}};
        if (poll(fds, KL_COUNT(fds), wait_ms) <= 0) return KL_OK;
        if (fds[2].revents) return kl_fail(err, KL_EUNAVAILABLE, 0, "interrupted");
        for (size_t i = 0; i < KL_COUNT(self->pipes); i++) {
            if (!fds[i].revents) continue;
            char block[4096];
            ssize_t n = read(fds[i].fd, block, sizeof block);
            if (n <= 0) kl_close_fd(&self->pipes[i][0]);
            if (n > 0) kl_write_bytes(&self->written[i], block, (size_t)n);
            if (self->written[i].failed) return kl_fail_memory(err);
            if (self->written[i].size > MAX_OUTPUT_BYTES)
                return kl_fail(err, KL_EINVAL, 0, "it wrote over %d MiB", MAX_OUTPUT_BYTES >> 20);
        }
    }
}

static kl_code explain_exit(const helper_process *self, int status, kl_error *err) {
    const kl_buf *said = &self->written[1];
    size_t end = said->size;
    while (end && said->data[end - 1] == '\n') end--;
    size_t length = KL_MIN(end, COMPLAINT_BYTES);
    return kl_fail(err, KL_EINVAL, 0, "it ended with %s %d%s%.*s", WIFEXITED(status) ? "status" : "signal",
                   WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), length ? ": " : "",
                   (int)length, length ? (const char *)said->data + end - length : "");
}

/* This waits for the program's exit, not for the end of its output, which a browser that it started may hold
 * open. */
static kl_code await(helper_process *self, int cancel_fd, kl_error *err) {
    int limit_s = self->interactive ? INTERACTIVE_S : UNATTENDED_S, status = 0;
    uint64_t deadline_ms = kl_now_ms() + (uint64_t)limit_s * 1000;
    /* The loop also ends if the program that we are linked into has reaped it. */
    while (!kl_process_try_reap(self->pid, &status)) {
        kl_code rc = collect(self, cancel_fd, 10, err);
        if (!rc && kl_now_ms() >= deadline_ms)
            rc = kl_fail(err, KL_EUNAVAILABLE, 0, "it did not finish in %d s", limit_s);
        if (!rc) continue;
        kill(self->interactive ? self->pid : -self->pid, SIGKILL);
        kl_process_reap(self->pid);
        return rc;
    }
    if (collect(self, -1, 0, err)) return err->code;
    return status ? explain_exit(self, status, err) : KL_OK;
}

kl_code kl_credential_helper_run(const kl_process_options *options, bool interactive, int cancel_fd,
                                 kl_buf *output, kl_error *err) {
    helper_process self = {.interactive = interactive, .pipes = {{-1, -1}, {-1, -1}}};
    kl_code rc = start(&self, *options, err);
    if (!rc) rc = await(&self, cancel_fd, err);
    if (!rc) KL_SWAP(*output, self.written[0]);
    for (size_t i = 0; i < KL_COUNT(self.pipes); i++) {
        kl_close_fd(&self.pipes[i][0]);
        kl_close_fd(&self.pipes[i][1]);
        kl_buf_free(&self.written[i]);
    }
    return rc;
}
