#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/system_info.h"
#include "base/thread.h"

enum { REAP_ALL_MS = 2000 };

static bool is_changed(const char *variable, const kl_strings *changes, size_t first) {
    size_t length = strcspn(variable, "=");
    for (size_t i = first; i < changes->count; i++)
        if (strcspn(changes->at[i], "=") == length && !strncmp(changes->at[i], variable, length)) return true;
    return false;
}

/* The caller frees the array, which borrows its strings. Returns NULL if memory runs out. */
static char **make_environment(const kl_strings *changes) {
    size_t inherited = 0, count = 0;
    while (environ[inherited]) inherited++;
    char **variables = calloc(inherited + changes->count + 1, sizeof *variables);
    for (size_t i = 0; variables && i < inherited; i++)
        if (!is_changed(environ[i], changes, 0)) variables[count++] = environ[i];
    for (size_t i = 0; variables && i < changes->count; i++)
        if (strchr(changes->at[i], '=') && !is_changed(changes->at[i], changes, i + 1))
            variables[count++] = changes->at[i];
    return variables;
}

/* A new child starts with every signal blocked, or it could run one of our handlers. */
static void reset_signals(void) {
    for (int number = 1; number < NSIG; number++) {
        struct sigaction old;
        if (sigaction(number, NULL, &old) || old.sa_handler == SIG_DFL) continue;
        bool is_vital = number == SIGINT || number == SIGTERM || number == SIGCHLD || number == SIGPIPE;
        if (old.sa_handler != SIG_IGN || is_vital) signal(number, SIG_DFL);
    }
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

/* This runs in the child, and returns only if it fails, with errno set. */
static void execute(const kl_process_options *options, char *const *environment, pid_t parent) {
    if (options->group == KL_OWN_GROUP) setpgid(0, 0);
    if (options->group == KL_OWN_SESSION) setsid();
    if (options->dies_with_us) prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) return; /* The parent died too early for the kernel to send that signal. */
    if (options->before_exec) options->before_exec(options->context);
    reset_signals();
    for (int stream = 0; stream < 3; stream++) {
        int fd = options->streams[stream];
        if (!fd) continue;
        if (fd == KL_NULL_STREAM) fd = open("/dev/null", (stream ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
        if (fd < 0 || dup2(fd, stream) < 0) return;
    }
    if (options->folder && chdir(options->folder)) return;
    execvpe(options->program ? options->program : options->argv[0], options->argv, environment);
}

/* This uses vfork, because the library also starts programs from inside large training processes, where fork
 * would copy the page tables and run other libraries' fork handlers. posix_spawn would avoid that too, but it
 * cannot ask for a signal at the parent's death. The shared memory also carries back the errno of the exec.
 */
static pid_t start(const kl_process_options *options, char *const *environment, volatile int *exec_errno) {
    pid_t parent = getpid();
    pid_t pid = vfork(); /* NOLINT(clang-analyzer-security.insecureAPI.vfork) */
    if (pid) return pid;
    execute(options, environment, parent); /* NOLINT(clang-analyzer-unix.Vfork) */
    *exec_errno = errno;
    _exit(127);
}

kl_code kl_process_spawn(const kl_process_options *options, pid_t *pid, kl_error *err) {
    *pid = 0;
    char **environment = make_environment(options->changes ? options->changes : &(kl_strings){0});
    if (!environment) return kl_fail_memory(err);
    volatile int exec_errno = 0;
    sigset_t before = kl_thread_block_signals();
    pid_t child = start(options, environment, &exec_errno);
    int fork_errno = errno;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free(environment);
    if (child < 0) return kl_fail_fork(err, fork_errno, options->argv[0]);
    *pid = child;
    if (!exec_errno) return KL_OK;
    kl_process_reap(child);
    return kl_fail(err, exec_errno == EMFILE ? KL_EIO : KL_EINVAL, exec_errno, "cannot run %s",
                   options->argv[0]);
}

kl_code kl_process_fork(void (*run)(int argument), int argument, pid_t *pid, kl_error *err) {
    sigset_t before = kl_thread_block_signals();
    *pid = fork();
    if (!*pid) {
        run(argument);
        _exit(0);
    }
    int fork_errno = errno;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return *pid < 0 ? kl_fail_fork(err, fork_errno, "a process") : KL_OK;
}

bool kl_is_runnable(const char *name) {
    if (strchr(name, '/')) return !access(name, X_OK);
    const char *path = kl_environment("PATH");
    for (const char *folder = path ? path : "/bin:/usr/bin";; folder++) {
        int length = (int)strcspn(folder, ":");
        if (!access(kl_path_of("%.*s%s%s", length, folder, length ? "/" : "", name).text, X_OK)) return true;
        folder += length;
        if (!*folder) return false;
    }
}

void kl_close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

void kl_process_adopt_orphans(void) { prctl(PR_SET_CHILD_SUBREAPER, 1); }

pid_t kl_process_find_exited(void) {
    siginfo_t info = {0};
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) ? 0 : info.si_pid;
}

int kl_process_reap(pid_t pid) {
    int status = 0;
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR) continue;
    return status;
}

/* __WNOTHREAD leaves other threads' children to them. Orphans count as children of the main thread. */
pid_t kl_process_try_reap(pid_t pid, int *status) { return waitpid(pid, status, WNOHANG | __WNOTHREAD); }

void kl_process_reap_all(void) {
    for (uint64_t end_ms = kl_now_ms() + REAP_ALL_MS; kl_now_ms() < end_ms;) {
        pid_t pid = kl_process_try_reap(-1, NULL);
        if (pid < 0) break;
        if (!pid) kl_sleep_ms(1);
    }
}

int kl_process_stopped_by(pid_t pid) {
    siginfo_t info = {0};
    if (!pid || waitid(P_PID, (id_t)pid, &info, WSTOPPED | WNOHANG | WNOWAIT)) return 0;
    return info.si_pid ? info.si_status : 0;
}
