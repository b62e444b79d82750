/* retry.h: how the servers of Paddle's mode wait, at their start, for etcd and for their turn. */
#ifndef KL_COMPAT_RETRY_H
#define KL_COMPAT_RETRY_H

#include <signal.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
    const volatile sig_atomic_t *stop;
    const kl_log *standby_log; /* This is told once why the step gives KL_EAGAIN. It may be NULL. */
    const kl_log
        *outage_log; /* This is told of KL_EUNAVAILABLE after `quiet_ms`, and then ever more rarely. */
    uint64_t quiet_ms;
    uint32_t standby_pause_ms; /* This is the pause after KL_EAGAIN: 0 for a step that itself waits. */
} kl_retry_policy;

/* Repeats the step while it gives KL_EAGAIN or KL_EUNAVAILABLE, and returns its last code. Returns KL_OK once
 * *stop is set. */
kl_code kl_retry(kl_retry_policy policy, kl_code (*step)(void *, kl_error *), void *context, kl_error *err);

#endif
