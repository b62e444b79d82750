#include "supervisor/child.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

enum { LONGEST_LINE = 1 << 16, MOST_HELD = 1 << 20, HOLD_MS = 5000, READS_AT_ONCE = 32 };
enum { LEFTOVER_MS = 2000, DESCRIPTORS = 1 << 15 };
enum { OUTPUT, ERRORS, REFUSAL, INPUT, PIPES }; /* the third carries the errno of an exec that fails */

kl_code kl_child_init(kl_child *child, const char *label, const char *log_path, kl_line_sink *sink,
                      void *context, kl_error *err) {
    *child = (kl_child){.sink = sink,
                        .context = context,
                        .log_fd = -1,
                        .input_fd = -1,
                        .lifeline = KL_NO_LIFELINE,
                        .pipes = {{.fd = -1}, {.fd = -1}}};
    snprintf(child->label, sizeof child->label, "%s", label);
    if (log_path) child->log_fd = open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    return log_path && child->log_fd < 0 ? kl_fail(err, KL_EIO, errno, "create %s", log_path) : KL_OK;
}

static void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

void kl_child_free(kl_child *child) {
    kl_lifeline_cut(&child->lifeline);
    for (int i = 0; i < 2; i++) {
        close_fd(&child->pipes[i].fd);
        kl_buf_free(&child->pipes[i].partial);
    }
    close_fd(&child->log_fd);
    close_fd(&child->input_fd);
    kl_buf_free(&child->held);
}

static bool is_changed(const char *variable, const kl_strings *changes) {
    size_t length = strcspn(variable, "=");
    for (size_t i = 0; i < changes->count; i++)
        if (strcspn(changes->at[i], "=") == length && !strncmp(changes->at[i], variable, length)) return true;
    return false;
}

static bool make_environment(const kl_child *child, const kl_strings *changes, kl_strings *out) {
    bool fits = kl_strings_add(out, kl_path_of("KILTER_LAUNCH=%016" PRIx64, child->launch).text) &&
                kl_strings_add(out, kl_lifeline_variable(&child->lifeline).text);
    for (char **variable = environ; *variable; variable++)
        if (!is_changed(*variable, changes) && !is_changed(*variable, out))
            fits &= kl_strings_add(out, *variable);
    for (size_t i = 0; i < changes->count; i++)
        if (strchr(changes->at[i], '=')) fits &= kl_strings_add(out, changes->at[i]);
    return fits;
}

/* Between fork and exec. */
static void become(const kl_child *child, char *const *argv, char *const *environment, int pipes[PIPES][2],
                   pid_t parent, const kl_watchdog *watchdog) {
    static const int handled[] = {SIGINT, SIGTERM, SIGHUP, SIGCHLD, SIGPIPE};
    sigset_t none;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    kl_watchdog_watch(watchdog, getpid());
    kl_lifeline_tie(&child->lifeline);
    for (size_t i = 0; i < KL_COUNT(handled); i++) signal(handled[i], SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    int input = pipes[INPUT][0] >= 0 ? pipes[INPUT][0] : open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (getppid() == parent && input >= 0 && dup2(input, 0) >= 0 && dup2(pipes[OUTPUT][1], 1) >= 0 &&
        dup2(pipes[ERRORS][1], 2) >= 0)
        execvpe(argv[0], argv, environment);
    int cause = errno;
    _exit(write(pipes[REFUSAL][1], &cause, sizeof cause) < 0 ? 126 : 127);
}

static kl_code spawn(kl_child *child, char *const *argv, char *const *environment, int pipes[PIPES][2],
                     const kl_watchdog *watchdog, kl_error *err) {
    for (int i = 0; i < (child->has_input ? PIPES : INPUT); i++)
        if (pipe2(pipes[i], O_CLOEXEC)) return kl_fail(err, KL_EIO, errno, "make a pipe");
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before); /* or the child might run the parent's handlers */
    pid_t parent = getpid(), pid = fork();
    if (!pid) become(child, argv, environment, pipes, parent, watchdog);
    int cause = pid < 0 ? errno : 0;
    close_fd(&pipes[REFUSAL][1]);
    bool refused = pid > 0 && read(pipes[REFUSAL][0], &cause, sizeof cause) > 0;
    sigprocmask(SIG_SETMASK, &before, NULL);
    if (refused) kl_watchdog_forget(watchdog, pid);
    if (refused) return kl_fail(err, cause == EMFILE ? KL_EIO : KL_EINVAL, cause, "cannot run %s", argv[0]);
    if (pid < 0) return kl_fail_fork(err, cause, argv[0]);
    child->pid = pid;
    child->running = true;
    KL_SWAP(child->input_fd, pipes[INPUT][1]);
    if (child->has_input) fcntl(child->input_fd, F_SETFL, O_NONBLOCK);
    for (int i = 0; i < 2; i++) {
        child->pipes[i].fd = pipes[i][0];
        pipes[i][0] = -1;
        fcntl(child->pipes[i].fd, F_SETFL, O_NONBLOCK);
    }
    return KL_OK;
}

kl_code kl_child_start(kl_child *child, char *const *argv, const kl_strings *changes,
                       const kl_watchdog *watchdog, kl_error *err) {
    kl_strings environment = {0};
    int pipes[PIPES][2] = {{-1, -1}, {-1, -1}, {-1, -1}, {-1, -1}};
    kl_code rc = kl_lifeline_open(&child->lifeline, err);
    if (!rc && !make_environment(child, changes, &environment)) rc = kl_fail_memory(err);
    if (!rc) rc = spawn(child, argv, environment.at, pipes, watchdog, err);
    for (int i = 0; i < 2 * PIPES; i++) close_fd(&pipes[i / 2][i % 2]);
    if (rc) kl_lifeline_cut(&child->lifeline);
    kl_strings_free(&environment);
    return rc;
}

void kl_child_release_held(kl_child *child) {
    for (size_t at = 0; at < child->held.size && !child->held.failed;) {
        const uint8_t *line = child->held.data + at, *end = memchr(line, '\n', child->held.size - at);
        child->sink(child->context, child->label, 2, (kl_span){line, (size_t)(end - line)});
        at += (size_t)(end - line) + 1;
    }
    kl_buf_free(&child->held);
}

static void pass_on(kl_child *child, int stream, kl_span line) {
    static const char traceback[] = "Traceback (most recent call last):";
    bool holds =
        stream == 2 && (child->held.size || memmem(line.data, line.size, traceback, strlen(traceback)));
    if (!holds) {
        child->sink(child->context, child->label, stream, line);
        return;
    }
    if (!child->held.size) child->held_ms = kl_now_ms();
    kl_write_bytes(&child->held, line.data, line.size);
    kl_write_u8(&child->held, '\n');
    if (child->held.size > MOST_HELD) kl_child_release_held(child);
}

static void end_line(kl_child *child, int index) {
    kl_buf *partial = &child->pipes[index].partial;
    if (partial->data && !partial->failed) pass_on(child, index + 1, kl_span_of(partial));
    partial->size = partial->failed = 0;
}

static void keep(kl_child *child, const void *bytes, size_t n) {
    if (child->log_fd >= 0 && write(child->log_fd, bytes, n) < 0)
        close_fd(&child->log_fd); /* it is still shown */
}

void kl_child_feed(kl_child *child, int stream, kl_span line) {
    keep(child, line.data, line.size);
    keep(child, "\n", 1);
    pass_on(child, stream, line);
}

static void read_pipe(kl_child *child, int index) {
    kl_child_pipe *from = &child->pipes[index];
    uint8_t bytes[LONGEST_LINE];
    for (int reads = 0; from->fd >= 0 && reads < READS_AT_ONCE; reads++) {
        ssize_t got = read(from->fd, bytes, sizeof bytes);
        if (got == 0) close_fd(&from->fd);
        if (got <= 0) return;
        keep(child, bytes, (size_t)got);
        for (const uint8_t *at = bytes, *end = bytes + got; at < end;) {
            const uint8_t *newline = memchr(at, '\n', (size_t)(end - at));
            kl_write_bytes(&from->partial, at, (size_t)((newline ? newline : end) - at));
            if (newline || from->partial.size >= LONGEST_LINE) end_line(child, index);
            at = newline ? newline + 1 : end;
        }
    }
}

void kl_child_read(kl_child *child) {
    read_pipe(child, 0);
    read_pipe(child, 1);
    if (child->running && child->held.size && kl_now_ms() - child->held_ms > HOLD_MS)
        kl_child_release_held(child);
}

void kl_child_close_input(kl_child *child) { close_fd(&child->input_fd); }

void kl_child_ended(kl_child *child, const kl_watchdog *watchdog) {
    if (child->pid) {
        kill(-child->pid, SIGKILL);
        kl_watchdog_forget(watchdog, child->pid);
    }
    kl_lifeline_cut(&child->lifeline);
    child->pid = 0;
    child->running = false;
    close_fd(&child->input_fd);
    for (int i = 0; i < 2; i++) {
        read_pipe(child, i);
        if (child->pipes[i].partial.size) end_line(child, i);
        close_fd(&child->pipes[i].fd);
    }
}

int kl_child_stop_signal(const kl_child *child) {
    siginfo_t info = {0};
    if (!child->pid || waitid(P_PID, (id_t)child->pid, &info, WSTOPPED | WNOHANG | WNOWAIT)) return 0;
    return info.si_pid ? info.si_status : 0;
}

bool kl_child_collect_mark(kl_child *child, const char *folder) {
    child->finished |= !unlink(kl_finish_mark_path(folder, child->launch).text);
    return child->finished;
}

void kl_child_signal_unless_finished(kl_child *child, const char *folder, int number) {
    if (!kl_child_collect_mark(child, folder) && child->pid) kill(-child->pid, number);
}

/* Each worker, server and host takes six here, and each worker a few in the master and every server. */
void kl_child_allow_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) || limit.rlim_cur >= DESCRIPTORS) return;
    limit.rlim_cur = KL_MIN(DESCRIPTORS, limit.rlim_max);
    setrlimit(RLIMIT_NOFILE, &limit);
}

void kl_child_await_all(void) {
    for (uint64_t end_ms = kl_now_ms() + LEFTOVER_MS; kl_now_ms() < end_ms;) {
        pid_t pid = waitpid(-1, NULL, WNOHANG);
        if (pid < 0) break;
        if (!pid) kl_sleep_ms(1);
    }
}
