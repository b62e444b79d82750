/* watchdog.h: a tiny process that outlives a killed supervisor just long enough to kill its children's
 * process groups. Their lifelines (job/supervisor_link.h) do that even if it is killed too, but a sandbox's
 * kernel may send no signals for a pipe. */
#ifndef KL_SUPERVISOR_WATCHDOG_H
#define KL_SUPERVISOR_WATCHDOG_H

#include <sys/types.h>

#include "base/error.h"

/* A zeroed watchdog has not been started. */
typedef struct {
    pid_t pid;
    int fd;
} kl_watchdog;

kl_code kl_watchdog_start(kl_watchdog *watchdog, kl_error *err);
/* Both may be called in a child before it executes its program. */
void kl_watchdog_watch(const kl_watchdog *watchdog, pid_t group);
void kl_watchdog_forget(const kl_watchdog *watchdog, pid_t group);
/* The watchdog kills the groups that it still watches, and exits. The caller reaps it. */
void kl_watchdog_dismiss(kl_watchdog *watchdog);

#endif
