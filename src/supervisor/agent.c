#include "supervisor/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/fs.h"
#include "base/system_info.h"
#include "net/address_probe.h"
#include "net/job_secret.h"
#include "proto/message.h"
#include "supervisor/agent_protocol.h"
#include "supervisor/child.h"

enum {
    /* The first wait is long, since the supervisor sends no setup until every host has said hello. */
    SETUP_MS = 600000,
    REACH_TRIES = 3,
    /* While more than this waits to be sent, the processes' output is not read. */
    MOST_UNSENT = 1 << 20,
    SHUTDOWN_MS = 1000,
};

typedef struct agent agent;

typedef struct {
    agent *agent;
    kl_child child;
    int stop_signal; /* The stop signal that the supervisor was last told of. */
    int gpu;         /* Its index in the agent's `gpus`, or -1. */
} agent_child;

struct agent {
    kl_buf inbox, outbox;
    uint64_t heard_ms, beat_ms, patience_ms;
    int sigchld; /* A signalfd for SIGCHLD. */
    KL_LIST(struct pollfd) polled;

    kl_path program, folder, mark;
    kl_strings argv[KL_MASTER];
    KL_LIST(uint32_t) gpus;
    kl_error setup_error; /* The first part of the setup that could not be met. */

    kl_watchdog watchdog;
    KL_LIST(agent_child *) processes;
};

static void tell(agent *a, kl_agent_message_kind kind, uint64_t launch, uint32_t number, kl_span text) {
    kl_agent_message_put(&a->outbox, &(kl_agent_message){kind, launch, number, text}, KL_AGENT_MESSAGE_UP);
}

static const kl_span no_text;

/* The third word of SSH_CONNECTION is the address at which the supervisor has reached this host. */
static void say_hello(agent *a) {
    char address[64] = "-";
    const char *connection = kl_environment("SSH_CONNECTION");
    if (connection) (void)sscanf(connection, "%*s %*s %63s", address);
    /* A login script may have left a line unfinished. */
    kl_write_u8(&a->outbox, KL_AGENT_MESSAGE_UP);
    kl_path text = kl_path_of("%s %s %s", kl_version(), address, kl_this_host().text);
    tell(a, KL_AGENT_MESSAGE_HELLO, 0, 0, kl_span_of_text(text.text));
}

/* ---- The setup ---- */

/* This changes the agent's own environment, since the agent too needs the new PATH to find the command, and
 * KILTER_SECRET_FILE to find the secret. */
static bool change_variable(const char *text) {
    size_t length = strcspn(text, "=");
    kl_path name = kl_path_of("%.*s", (int)length, text);
    return !(text[length] ? setenv(name.text, text + length + 1, 1) : unsetenv(name.text));
}

static kl_code reach(const char *text, kl_error *err) {
    kl_address address;
    if (kl_address_parse(text, &address, err)) return err->code;
    for (int tries = 0; tries < REACH_TRIES; tries++)
        if (!kl_probe(&address, -1, err)) return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "it cannot connect to this machine (%s): the hosts must reach each other on every TCP port",
        err->text);
}

static kl_code join(agent *a, const char *folder, uint64_t mark, kl_error *err) {
    a->folder = kl_path_of("%s", folder);
    a->mark = kl_path_of(KL_MARK_PATH, folder, (unsigned long long)mark);
    int fd = open(a->mark.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return kl_fail(err, KL_EINVAL, 0,
                       "it cannot write in %s (%s): --out must be a folder that all hosts share, at one path",
                       folder, strerror(errno));
    close(fd);
    if (!change_variable(KL_HOST_MEMORY_VARIABLE) ||
        !change_variable(
            kl_path_of(KL_HOST_MEMORY_VARIABLE "=%llu", (unsigned long long)kl_default_server_memory()).text))
        return kl_fail_memory(err);
    return kl_access_of_job(folder, 0, false, &(kl_access){0}, err);
}

static kl_code apply_setup(agent *a, const kl_agent_message *message, const char *text, kl_error *err) {
    bool fits = true;
    switch (message->kind) {
    case KL_AGENT_MESSAGE_PATIENCE: a->patience_ms = message->number; break;
    case KL_AGENT_MESSAGE_CHANGE: fits = change_variable(text); break;
    case KL_AGENT_MESSAGE_GPU: fits = kl_list_push(&a->gpus, message->number); break;
    case KL_AGENT_MESSAGE_WORD: {
        kl_strings *argv = &a->argv[message->number == KL_WORKER ? KL_WORKER : KL_PSERVER];
        fits = kl_strings_add(argv, *text || argv->count ? text : a->program.text);
        break;
    }
    case KL_AGENT_MESSAGE_ENTER:
        if (!chdir(text))
            return change_variable(kl_path_of("PWD=%s", text).text) ? KL_OK : kl_fail_memory(err);
        return kl_fail(err, KL_EINVAL, 0,
                       "it cannot enter %s (%s): run the command in a folder that every host has", text,
                       strerror(errno));
    case KL_AGENT_MESSAGE_NEED:
        if (!access(text, R_OK)) break;
        return kl_fail(err, KL_EINVAL, 0,
                       "it cannot read %s (%s): the data must be at one path on every host", text,
                       strerror(errno));
    case KL_AGENT_MESSAGE_REACH: return reach(text, err);
    case KL_AGENT_MESSAGE_JOIN: return join(a, text, message->launch, err);
    default: break;
    }
    return fits ? KL_OK : kl_fail_memory(err);
}

/* ---- Processes ---- */

static void pass_line(void *context, const char *label, int stream, kl_span line) {
    (void)label;
    const agent_child *p = context;
    size_t at = 0;
    do {
        kl_span piece = {line.data + at, KL_MIN(line.size - at, KL_AGENT_MESSAGE_MOST_OUTPUT)};
        tell(p->agent, KL_AGENT_MESSAGE_OUTPUT, p->child.launch, (uint32_t)stream, piece);
        at += piece.size;
    } while (at < line.size);
}

static int least_used_gpu(const agent *a) {
    int best = -1;
    for (size_t g = 0, fewest = SIZE_MAX; g < a->gpus.count; g++) {
        size_t users = 0;
        for (size_t i = 0; i < a->processes.count; i++) users += a->processes.at[i]->gpu == (int)g;
        if (users < fewest) best = (int)g;
        fewest = KL_MIN(fewest, users);
    }
    return best;
}

static kl_code start(agent *a, const kl_agent_message *message, kl_error *err) {
    kl_role role = message->number == KL_WORKER ? KL_WORKER : KL_PSERVER;
    if (!a->argv[role].count) return kl_fail(err, KL_EINVAL, 0, "no command was given");
    agent_child *p = calloc(1, sizeof *p);
    if (!p || !kl_list_reserve(&a->processes, a->processes.count + 1)) {
        free(p);
        return kl_fail_memory(err);
    }
    *p = (agent_child){.agent = a, .gpu = role == KL_WORKER ? least_used_gpu(a) : -1};
    kl_strings changes = {0};
    kl_code rc = kl_child_init(&p->child, "", NULL, pass_line, p, err);
    if (p->gpu >= 0 && !kl_argv_add(&changes, "CUDA_VISIBLE_DEVICES=%u", a->gpus.at[p->gpu]))
        rc = kl_fail_memory(err);
    p->child.launch = message->launch;
    if (!rc) rc = kl_child_start(&p->child, a->argv[role].at, &changes, &a->watchdog, err);
    kl_strings_free(&changes);
    if (rc) {
        free(p);
        return rc;
    }
    a->processes.at[a->processes.count++] = p;
    tell(a, KL_AGENT_MESSAGE_STARTED, message->launch, (uint32_t)p->child.pid, no_text);
    return KL_OK;
}

/* Call this before the child is reaped, while the number of its process group cannot yet be reused. */
static void remove_child(agent *a, size_t index) {
    agent_child *p = a->processes.at[index];
    kl_child_ended(&p->child, &a->watchdog);
    kl_child_release_held(&p->child);
    if (kl_child_collect_mark(&p->child, a->folder.text))
        tell(a, KL_AGENT_MESSAGE_FINISHED, p->child.launch, 0, no_text);
    kl_child_free(&p->child);
    free(p);
    kl_list_remove(&a->processes, index);
}

/* Returns false if the watchdog has died. The agent then exits, and the supervisor starts another, as it does
 * after any other loss. */
static bool reap(agent *a) {
    for (struct signalfd_siginfo info; read(a->sigchld, &info, sizeof info) > 0;) continue;
    for (pid_t pid; (pid = kl_process_find_exited());) {
        uint64_t launch = 0;
        for (size_t i = 0; !launch && i < a->processes.count; i++) {
            if (a->processes.at[i]->child.pid != pid) continue;
            launch = a->processes.at[i]->child.launch;
            remove_child(a, i);
        }
        int status = kl_process_reap(pid);
        if (launch) tell(a, KL_AGENT_MESSAGE_EXITED, launch, (uint32_t)status, no_text);
        if (pid == a->watchdog.pid) return false;
    }
    return true;
}

static void beat(agent *a, uint64_t now_ms) {
    if (now_ms < a->beat_ms) return;
    a->beat_ms = now_ms + KL_AGENT_MESSAGE_BEAT_MS;
    if (!a->outbox.size) tell(a, KL_AGENT_MESSAGE_BEAT, 0, 0, no_text);
    for (size_t i = 0; i < a->processes.count; i++) {
        agent_child *p = a->processes.at[i];
        int number = kl_process_stopped_by(p->child.pid);
        if (number == p->stop_signal) continue;
        p->stop_signal = number;
        tell(a, KL_AGENT_MESSAGE_FROZEN, p->child.launch, (uint32_t)number, no_text);
    }
}

/* ---- The supervisor ---- */

/* The finish mark is looked for here, since another host's cache of the folder may not show it yet. */
static void pass_signal(agent *a, kl_child *child, const kl_agent_message *message) {
    if (message->kind != KL_AGENT_MESSAGE_SIGNAL_UNFINISHED) {
        kill(message->kind == KL_AGENT_MESSAGE_SIGNAL ? child->pid : -child->pid, (int)message->number);
        return;
    }
    kl_child_signal_unless_finished(child, a->folder.text, (int)message->number);
    if (child->finished) tell(a, KL_AGENT_MESSAGE_FINISHED, child->launch, 0, no_text);
}

static void handle_message(agent *a, const kl_agent_message *message) {
    kl_error err;
    if (message->kind == KL_AGENT_MESSAGE_START) {
        if (start(a, message, &err))
            tell(a, KL_AGENT_MESSAGE_REFUSAL, message->launch, 0, kl_span_of_text(err.text));
    } else if (message->kind == KL_AGENT_MESSAGE_SIGNAL || message->kind == KL_AGENT_MESSAGE_SIGNAL_GROUP ||
               message->kind == KL_AGENT_MESSAGE_SIGNAL_UNFINISHED) {
        for (size_t i = 0; i < a->processes.count; i++)
            if (a->processes.at[i]->child.launch == message->launch)
                pass_signal(a, &a->processes.at[i]->child, message);
    } else if (!a->setup_error.code && apply_setup(a, message, (const char *)message->text.data, &err)) {
        a->setup_error = err;
    }
    if (message->kind == KL_AGENT_MESSAGE_JOIN)
        tell(a, a->setup_error.code ? KL_AGENT_MESSAGE_REFUSAL : KL_AGENT_MESSAGE_READY, 0, 0,
             kl_span_of_text(a->setup_error.text));
}

/* Reads and obeys the supervisor's messages. Returns false once it has hung up. */
static bool read_messages(agent *a) {
    uint8_t bytes[1 << 16];
    ssize_t got = read(STDIN_FILENO, bytes, sizeof bytes);
    if (got <= 0) return got < 0 && (errno == EAGAIN || errno == EINTR);
    kl_write_bytes(&a->inbox, bytes, (size_t)got);
    if (a->inbox.failed) return false;
    uint8_t *at = a->inbox.data, *last = at + a->inbox.size;
    for (uint8_t *end; (end = memchr(at, KL_AGENT_MESSAGE_DOWN, (size_t)(last - at))); at = end + 1) {
        kl_agent_message message;
        if (kl_agent_message_parse((kl_span){at, (size_t)(end - at)}, &message)) handle_message(a, &message);
    }
    a->inbox.size = (size_t)(last - at);
    memmove(a->inbox.data, at, a->inbox.size);
    a->heard_ms = kl_now_ms();
    return true;
}

static bool turn(agent *a) {
    size_t count = a->outbox.size < MOST_UNSENT ? a->processes.count : 0;
    if (!kl_list_reserve(&a->polled, 2 * count + 3)) return false;
    struct pollfd *polled = a->polled.at;
    polled[0] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};
    polled[1] = (struct pollfd){.fd = a->outbox.size ? STDOUT_FILENO : -1, .events = POLLOUT};
    polled[2] = (struct pollfd){.fd = a->sigchld, .events = POLLIN};
    for (size_t i = 0; i < 2 * count; i++)
        polled[i + 3] =
            (struct pollfd){.fd = a->processes.at[i / 2]->child.pipes[i % 2].fd, .events = POLLIN};
    poll(polled, 2 * count + 3, KL_AGENT_MESSAGE_BEAT_MS);
    for (size_t i = 0; i < count; i++) {
        kl_child *child = &a->processes.at[i]->child;
        if (polled[2 * i + 3].revents || polled[2 * i + 4].revents) kl_child_read(child);
        /* The supervisor holds tracebacks back itself, so the agent does not. */
        kl_child_release_held(child);
    }
    uint64_t now_ms = kl_now_ms();
    if (!read_messages(a) || !reap(a)) return false;
    beat(a, now_ms);
    return kl_agent_messages_flush(&a->outbox, STDOUT_FILENO) && now_ms < a->heard_ms + a->patience_ms;
}

static kl_code prepare(agent *a, kl_error *err) {
    if (!realpath("/proc/self/exe", a->program.text)) return kl_fail(err, KL_EIO, errno, "find this program");
    sigset_t sigchld;
    sigemptyset(&sigchld);
    sigaddset(&sigchld, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &sigchld, NULL);
    a->sigchld = signalfd(-1, &sigchld, SFD_CLOEXEC | SFD_NONBLOCK);
    if (a->sigchld < 0) return kl_fail(err, KL_EIO, errno, "watch for signals");
    kl_process_adopt_orphans();
    kl_child_allow_descriptors();
    for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO; fd++)
        fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
    return kl_watchdog_start(&a->watchdog, err);
}

static void kill_and_reap_all(agent *a) {
    while (a->processes.count) remove_child(a, a->processes.count - 1);
    kl_watchdog_dismiss(&a->watchdog);
    kl_process_reap_all();
    if (*a->mark.text) unlink(a->mark.text);
    for (uint64_t end_ms = kl_now_ms() + SHUTDOWN_MS;
         kl_agent_messages_flush(&a->outbox, STDOUT_FILENO) && a->outbox.size && kl_now_ms() < end_ms;)
        kl_sleep_ms(1);
}

kl_code kl_agent_serve(kl_error *err) {
    agent a = {.heard_ms = kl_now_ms(), .patience_ms = SETUP_MS, .sigchld = -1};
    kl_code rc = prepare(&a, err);
    if (!rc) {
        say_hello(&a);
        while (turn(&a)) continue;
        kill_and_reap_all(&a);
    }
    if (a.sigchld >= 0) close(a.sigchld);
    for (size_t role = 0; role < KL_COUNT(a.argv); role++) kl_strings_free(&a.argv[role]);
    kl_buf_free(&a.inbox);
    kl_buf_free(&a.outbox);
    free(a.polled.at);
    free(a.gpus.at);
    free(a.processes.at);
    return rc;
}
