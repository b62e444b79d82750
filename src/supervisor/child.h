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
    int fd; /* It is -1 once closed. */
    kl_buf partial;
} kl_child_pipe;

typedef struct {
    char label[24]; /* It is empty for Kilter's own roles, whose lines say who they are. */
    kl_line_sink *sink;
    void *context;
    int log_fd; /* The file that its output is appended to, or -1. */

    /* If set, we write its standard input through `input_fd`, which does not block. Otherwise that is
     * /dev/null. */
    bool has_input;

    bool running;
    pid_t pid;       /* It is 0 unless the process is running on this machine. */
    uint64_t launch; /* The process's $KILTER_LAUNCH, which the caller sets before each start. */
    int input_fd;
    kl_lifeline lifeline;   /* It is cut when the child ends. */
    bool finished;          /* A worker has been seen to leave its finish mark. */
    kl_child_pipe pipes[2]; /* They carry its standard output and error. */
    /* A Python traceback is held back for a moment. If the process dies of that error its peers will too, and
     * the user needs to see only one traceback. */
    kl_buf held;
    uint64_t held_ms;
} kl_child;

/* `log_path` may be NULL. */
kl_code kl_child_init(kl_child *child, const char *label, const char *log_path, kl_line_sink *sink,
                      void *context, kl_error *err);
void kl_child_free(kl_child *child);

/* `changes` are to its environment, as in kl_process_options. The code is KL_EINVAL if the program cannot be
 * run. */
kl_code kl_child_start(kl_child *child, char *const *argv, const kl_strings *changes,
                       const kl_watchdog *watchdog, kl_error *err);
/* Passes on what it has written so far, without blocking. */
void kl_child_read(kl_child *child);
/* Takes a line, without its newline, that a process on another host has printed. */
void kl_child_feed(kl_child *child, int stream, kl_span line);
/* Kills the child's process group, and reads the rest of its output. Call this before the child is reaped. */
void kl_child_ended(kl_child *child, const kl_watchdog *watchdog);
void kl_child_release_held(kl_child *child);
/* Takes a worker's finish mark from the job's folder, if it has left one, and returns `finished`. */
bool kl_child_collect_mark(kl_child *child, const char *folder);
/* Sends the signal, which may be 0, to the child's process group, unless the child has left its finish mark.
 */
void kl_child_signal_unless_finished(kl_child *child, const char *folder, int number);

/* Raises this process's limit on descriptors to what the children of the largest job take. */
void kl_child_allow_descriptors(void);

#endif
