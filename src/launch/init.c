#include "launch/init.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"

enum { GRACE_MS = 30000, LEFTOVER_GRACE_MS = 2000, UNKILLABLE_MS = 10000, LOOK_MS = 50 };

static const int handled[] = {SIGCHLD, SIGPIPE, SIGHUP,  SIGINT,  SIGQUIT,
                              SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH};

/* Signals go through a pipe. A signalfd would miss some, because libraries start threads that block no
 * signal. */
static volatile sig_atomic_t signal_sink = -1, cancel_sink = -1;

static void on_signal(int number) {
    int saved = errno;
    bool noted = number != SIGPIPE && write(signal_sink, &(char){(char)number}, 1) == 1;
    if (noted && (number == SIGINT || number == SIGTERM)) eventfd_write(cancel_sink, 1);
    errno = saved;
}

kl_code kl_init_open(kl_init *init, uint64_t grace_ms, kl_error *err) {
    *init = (kl_init){.grace_ms = grace_ms, .signal_fd = -1, .kill_ms = UINT64_MAX};
    int ends[2];
    cancel_sink = init->cancel_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (init->cancel_fd < 0 || pipe2(ends, O_CLOEXEC | O_NONBLOCK))
        return kl_fail(err, KL_EIO, errno, "make a pipe");
    init->signal_fd = ends[0];
    signal_sink = ends[1];
    for (size_t i = 0; i < KL_COUNT(handled); i++) {
        struct sigaction before, action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
        sigaction(handled[i], &action, &before);
        /* Under nohup, SIGHUP stays ignored. */
        if (handled[i] == SIGHUP && before.sa_handler == SIG_IGN) signal(SIGHUP, SIG_IGN);
    }
    kl_process_adopt_orphans();
    kl_find_descendants(&(kl_descendants){0}, &init->strangers);
    return KL_OK;
}

/* The handlers stay, so that a late signal does not cut the last report short. */
void kl_init_close(kl_init *init) {
    int fds[] = {signal_sink, init->signal_fd, init->cancel_fd};
    signal_sink = cancel_sink = -1;
    for (size_t i = 0; i < KL_COUNT(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    free(init->strangers.at);
}

/* In a session of its own the child has no controlling terminal. It can then read ours freely, and gets
 * Ctrl-C only once, from us. */
kl_code kl_init_start(kl_init *init, size_t child, const kl_command_line *program, kl_error *err) {
    char own[PATH_MAX];
    kl_process_options options = {.argv = program->argv.at,
                                  .changes = &program->changes,
                                  .folder = program->folder,
                                  .group = KL_OWN_SESSION,
                                  .dies_with_us = true};
    if (program->is_kilter) options.program = realpath("/proc/self/exe", own) ? own : "/proc/self/exe";
    pid_t pid;
    if (program->failed) return kl_fail_memory(err);
    if (kl_process_spawn(&options, &pid, err)) return err->code;
    init->children[child] = (kl_init_child){.pid = pid, .group = pid};
    return KL_OK;
}

/* Signals each child's process group, and returns whether any group is left. */
static bool signal_groups(kl_init *init, int number) {
    bool any = false;
    for (kl_init_child *child = init->children; child < init->children + KL_MAX_CHILDREN; child++) {
        if (child->group > 1 && kill(-child->group, number) && !child->pid) child->group = 0;
        any |= child->group != 0;
    }
    return any;
}

static bool is_in_a_group(const kl_init *init, const kl_process_info *process) {
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++)
        if (init->children[i].group == process->group) return true;
    return false;
}

/* Signals the descendants that have left their process group, and returns whether there are any. */
static bool signal_strays(const kl_init *init, int number) {
    kl_descendants found = {0};
    bool any = false;
    kl_find_descendants(&init->strangers, &found);
    for (size_t i = 0; i < found.count; i++)
        if (found.at[i].pid > 1 && !is_in_a_group(init, &found.at[i])) any |= !kill(found.at[i].pid, number);
    free(found.at);
    return any;
}

static void begin_grace(kl_init *init, bool endless_by_default) {
    init->told = true;
    if (init->grace_ms != KL_DEFAULT_GRACE)
        init->kill_ms = KL_MIN(init->kill_ms, kl_now_ms() + init->grace_ms);
    else
        init->kill_ms = endless_by_default ? UINT64_MAX : KL_MIN(init->kill_ms, kl_now_ms() + GRACE_MS);
}

static void pass_on(kl_init *init, int number) {
    bool heard_already = number == SIGTERM && init->told && !init->stop_signal;
    bool has_children = signal_groups(init, heard_already ? 0 : number);
    bool ends =
        number == SIGINT || number == SIGTERM || (!has_children && (number == SIGHUP || number == SIGQUIT));
    if (!ends || init->stop_signal) return;
    init->stop_signal = number;
    begin_grace(init, getpid() == 1);
}

static void reap(kl_init *init) {
    int status;
    for (pid_t pid; (pid = kl_process_try_reap(-1, &status)) > 0;)
        for (kl_init_child *child = init->children; child < init->children + KL_MAX_CHILDREN; child++) {
            if (child->pid != pid) continue;
            child->pid = 0;
            child->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        }
    signal_groups(init, 0);
}

bool kl_init_has_a_child(const kl_init *init) {
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++)
        if (init->children[i].pid) return true;
    return false;
}

void kl_init_wait(kl_init *init, const int *fds, size_t fd_count, uint32_t timeout_ms) {
    assert(fd_count <= KL_MAX_OTHER_FDS);
    struct pollfd all[1 + KL_MAX_OTHER_FDS] = {{.fd = init->signal_fd, .events = POLLIN}};
    for (size_t i = 0; i < fd_count; i++) all[1 + i] = (struct pollfd){.fd = fds[i], .events = POLLIN};
    uint64_t now_ms = kl_now_ms(), left_ms = init->kill_ms > now_ms ? init->kill_ms - now_ms : LOOK_MS;
    poll(all, 1 + fd_count, (int)KL_MIN(timeout_ms, left_ms));
    for (char number; read(init->signal_fd, &number, 1) == 1;)
        if (number != SIGCHLD) pass_on(init, number);
    reap(init);
    if (kl_now_ms() < init->kill_ms) return;
    init->overdue |= kl_init_has_a_child(init);
    signal_groups(init, SIGKILL);
    signal_strays(init, SIGKILL);
}

void kl_init_stop(kl_init *init) {
    if (init->told) return;
    signal_groups(init, SIGTERM);
    begin_grace(init, false);
}

void kl_init_clear(kl_init *init) {
    if (!init->told && !kl_init_has_a_child(init)) init->kill_ms = kl_now_ms() + LEFTOVER_GRACE_MS;
    kl_init_stop(init);
    signal_strays(init, SIGTERM);
    while (signal_groups(init, 0) || signal_strays(init, 0)) {
        if (kl_now_ms() > init->kill_ms && kl_now_ms() - init->kill_ms > UNKILLABLE_MS) break;
        kl_init_wait(init, NULL, 0, LOOK_MS);
    }
    reap(init);
    init->told = false;
    init->kill_ms = UINT64_MAX;
}
