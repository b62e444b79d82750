/* watchdog.h: a tiny process that outlives a killed supervisor just long enough to kill its children's
 * process groups. Their lifelines (job/supervisor_link.h) do that even if it is killed too, but a sandbox's
 * kernel may send no signals for a pipe. */
#ifndef KL_SUPERVISOR_WATCHDOG_H
#define KL_SUPERVISOR_WATCHDOG_H

#include <sys/types.h>

#include "base/error.h"

/* Zeroed is not started. */
typedef struct {
    pid_t pid;
    int fd;
} kl_watchdog;

kl_code kl_watchdog_start(kl_watchdog *watchdog, kl_error *err);
/* Both are safe between fork and exec. */
void kl_watchdog_watch(const kl_watchdog *watchdog, pid_t group);
void kl_watchdog_forget(const kl_watchdog *watchdog, pid_t group);
/* It ends, killing what it still watches, and is left to be reaped. */
void kl_watchdog_dismiss(kl_watchdog *watchdog);

#endif
