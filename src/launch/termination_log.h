/* termination_log.h: how a launch ended, in words for the pod's status. */
#ifndef KL_LAUNCH_TERMINATION_LOG_H
#define KL_LAUNCH_TERMINATION_LOG_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { KL_EXIT_TOO_MANY_FAILED = 3 };

typedef struct {
    int status;      /* The status to exit with. */
    bool of_command; /* The status is the command's own. */
    /* The text is one of the old scripts', and replaces the termination log as theirs did. */
    bool overwrites;
    char text[sizeof(kl_error){0}.text]; /* It is empty after a success. */
} kl_termination_log;

/* What the launcher knows about why a signal came. */
typedef struct {
    int forwarded; /* The signal that it passed on, or 0. */
    bool overdue, out_of_memory;
} kl_exit_context;

kl_termination_log kl_termination_log_of_command(int status, kl_exit_context exit_context);
/* Adds the text to the file, or with a NULL path to /dev/termination-log if there is one. */
kl_code kl_termination_log_write(const kl_termination_log *termination, const char *path, kl_error *err);

/* Returns how many processes the kernel has killed for the memory limit of this container. */
uint64_t kl_memory_kills(void);

#endif
