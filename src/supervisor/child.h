/* child.h: one supervised process, in a process group of its own, with its output read line by line. One
 * that runs on another host has no pid here, and its output is fed to it. */
#ifndef KL_SUPERVISOR_CHILD_H
#define KL_SUPERVISOR_CHILD_H

#include "base/codec.h"
#include "base/process.h"
#include "job/supervisor_link.h"
#include "supervisor/watchdog.h"

/* Takes a line, without its newline. `stream` is 1 or 2. */
typedef void kl_line_sink(void *context, const char *label, int stream, kl_span line);

typedef struct {
    int fd; /* -1: closed */
    kl_buf partial;
} kl_child_pipe;

typedef struct {
    char label[24]; /* "" for Kilter's own roles, whose lines say who they are */
    kl_line_sink *sink;
    void *context;
    int log_fd; /* where its output is kept, or -1 */

    bool has_input; /* its standard input is input_fd, which does not block, and not /dev/null */

    bool running;
    pid_t pid;       /* 0 unless it is running here */
    uint64_t launch; /* for the caller to set before each start: its $KILTER_LAUNCH */
    int input_fd;
    kl_lifeline lifeline;   /* It is cut when the child ends. */
    bool finished;          /* A worker has been seen to leave its finish mark. */
    kl_child_pipe pipes[2]; /* its standard output and error */
    /* A Python traceback is held back for a moment: if the process dies of it, so will its peers, and one is
     * enough. */
    kl_buf held;
    uint64_t held_ms;
} kl_child;

/* `log_path` may be NULL. */
kl_code kl_child_init(kl_child *child, const char *label, const char *log_path, kl_line_sink *sink,
                      void *context, kl_error *err);
void kl_child_free(kl_child *child);

/* `changes` are NAME=VALUE to set in its environment, or NAME to unset. KL_EINVAL if the program cannot be
 * run. */
kl_code kl_child_start(kl_child *child, char *const *argv, const kl_strings *changes,
                       const kl_watchdog *watchdog, kl_error *err);
/* Passes on what it has written so far, without blocking. */
void kl_child_read(kl_child *child);
/* Takes a line, without its newline, of one that runs elsewhere. */
void kl_child_feed(kl_child *child, int stream, kl_span line);
/* For one that is not yet reaped: ends its group, and reads the rest. */
void kl_child_ended(kl_child *child, const kl_watchdog *watchdog);
void kl_child_release_held(kl_child *child);
/* Takes a worker's finish mark from the job's folder, if it has left one, and returns `finished`. */
bool kl_child_collect_mark(kl_child *child, const char *folder);
/* The signal, which may be 0, is for its group. */
void kl_child_signal_unless_finished(kl_child *child, const char *folder, int number);

/* Raises this process's limit on descriptors to what the children of the largest job take. */
void kl_child_allow_descriptors(void);

#endif
