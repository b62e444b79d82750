/* termination_log.h: how a launch ended, in words for the pod's status. */
#ifndef KL_LAUNCH_TERMINATION_LOG_H
#define KL_LAUNCH_TERMINATION_LOG_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

enum { KL_EXIT_TOO_MANY_FAILED = 3 };

typedef struct {
    int status;      /* to exit with */
    bool of_command; /* the status is the command's own */
    bool overwrites; /* the text is one of the old scripts', which stood alone in the termination log */
    char text[sizeof(kl_error){0}.text]; /* empty after a success */
} kl_termination_log;

/* What the launcher knows of why a signal came. */
typedef struct {
    int forwarded; /* the signal that it passed on, or 0 */
    bool overdue, out_of_memory;
} kl_exit_context;

kl_termination_log kl_termination_log_of_command(int status, kl_exit_context exit_context);
/* Adds the text to the file, or with a NULL path to /dev/termination-log if there is one. */
kl_code kl_termination_log_write(const kl_termination_log *termination, const char *path, kl_error *err);

/* How many processes the kernel has killed for the memory limit of this container. */
uint64_t kl_memory_kills(void);

#endif
