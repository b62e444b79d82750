#include "supervisor/child.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/rlimits.h"

enum { LONGEST_LINE = 1 << 16, MOST_HELD = 1 << 20, HOLD_MS = 5000, READS_AT_ONCE = 32 };
enum { DESCRIPTORS = 1 << 15 };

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

void kl_child_free(kl_child *child) {
    kl_lifeline_cut(&child->lifeline);
    for (int i = 0; i < 2; i++) {
        kl_close_fd(&child->pipes[i].fd);
        kl_buf_free(&child->pipes[i].partial);
    }
    kl_close_fd(&child->log_fd);
    kl_close_fd(&child->input_fd);
    kl_buf_free(&child->held);
}

typedef struct {
    const kl_lifeline *lifeline;
    const kl_watchdog *watchdog;
} safeguards;

/* The child does this itself, so that there is no moment at which our death would leave its group running. */
static void arm_safeguards(const void *context) {
    const safeguards *guards = context;
    kl_watchdog_watch(guards->watchdog, getpid());
    kl_lifeline_tie(guards->lifeline);
    signal(SIGHUP, SIG_DFL); /* Under nohup only the supervisor ignores it. */
}

static int take_unblocked(int *fd) {
    int taken = *fd;
    *fd = -1;
    fcntl(taken, F_SETFL, O_NONBLOCK);
    return taken;
}

/* `pipes` are for the standard input, output and error. The caller closes the ends that are left there. */
static kl_code spawn(kl_child *child, char *const *argv, const kl_strings *changes, int pipes[3][2],
                     const kl_watchdog *watchdog, kl_error *err) {
    for (int i = !child->has_input; i < 3; i++)
        if (pipe2(pipes[i], O_CLOEXEC)) return kl_fail(err, KL_EIO, errno, "make a pipe");
    kl_process_options options = {
        .argv = argv,
        .changes = changes,
        .streams = {child->has_input ? pipes[0][0] : KL_NULL_STREAM, pipes[1][1], pipes[2][1]},
        .group = KL_OWN_GROUP,
        .dies_with_us = true,
        .before_exec = arm_safeguards,
        .context = &(safeguards){&child->lifeline, watchdog}};
    pid_t pid;
    if (kl_process_spawn(&options, &pid, err)) {
        if (pid) kl_watchdog_forget(watchdog, pid);
        return err->code;
    }
    child->pid = pid;
    child->running = true;
    if (child->has_input) child->input_fd = take_unblocked(&pipes[0][1]);
    for (int i = 0; i < 2; i++) child->pipes[i].fd = take_unblocked(&pipes[i + 1][0]);
    return KL_OK;
}

kl_code kl_child_start(kl_child *child, char *const *argv, const kl_strings *changes,
                       const kl_watchdog *watchdog, kl_error *err) {
    kl_strings all_changes = {0};
    int pipes[3][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
    kl_code rc = kl_lifeline_open(&child->lifeline, err);
    if (!rc && !(kl_argv_extend(&all_changes, changes) &&
                 kl_argv_add(&all_changes, "KILTER_LAUNCH=%016" PRIx64, child->launch) &&
                 kl_strings_add(&all_changes, kl_lifeline_variable(&child->lifeline).text)))
        rc = kl_fail_memory(err);
    if (!rc) rc = spawn(child, argv, &all_changes, pipes, watchdog, err);
    for (int i = 0; i < 6; i++) kl_close_fd(&pipes[i / 2][i % 2]);
    if (rc) kl_lifeline_cut(&child->lifeline);
    kl_strings_free(&all_changes);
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

static void append_to_log(kl_child *child, const void *bytes, size_t n) {
    if (child->log_fd >= 0 && write(child->log_fd, bytes, n) < 0)
        /* The output is still shown, though no longer logged. */
        kl_close_fd(&child->log_fd);
}

void kl_child_feed(kl_child *child, int stream, kl_span line) {
    append_to_log(child, line.data, line.size);
    append_to_log(child, "\n", 1);
    pass_on(child, stream, line);
}

static void read_pipe(kl_child *child, int index) {
    kl_child_pipe *from = &child->pipes[index];
    uint8_t bytes[LONGEST_LINE];
    for (int reads = 0; from->fd >= 0 && reads < READS_AT_ONCE; reads++) {
        ssize_t got = read(from->fd, bytes, sizeof bytes);
        if (got == 0) kl_close_fd(&from->fd);
        if (got <= 0) return;
        append_to_log(child, bytes, (size_t)got);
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

void kl_child_ended(kl_child *child, const kl_watchdog *watchdog) {
    if (child->pid) {
        kill(-child->pid, SIGKILL);
        kl_watchdog_forget(watchdog, child->pid);
    }
    kl_lifeline_cut(&child->lifeline);
    child->pid = 0;
    child->running = false;
    kl_close_fd(&child->input_fd);
    for (int i = 0; i < 2; i++) {
        read_pipe(child, i);
        if (child->pipes[i].partial.size) end_line(child, i);
        kl_close_fd(&child->pipes[i].fd);
    }
}

bool kl_child_collect_mark(kl_child *child, const char *folder) {
    child->finished |= !unlink(kl_finish_mark_path(folder, child->launch).text);
    return child->finished;
}

void kl_child_signal_unless_finished(kl_child *child, const char *folder, int number) {
    if (!kl_child_collect_mark(child, folder) && child->pid) kill(-child->pid, number);
}

/* Each worker, server and host takes six descriptors here, and each worker a few in the master and in every
 * server. */
void kl_child_allow_descriptors(void) { kl_rlimit_raise(RLIMIT_NOFILE, DESCRIPTORS); }
