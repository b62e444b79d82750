/* process.h: runs a standalone pserver for real. */
#ifndef KL_COMPAT_PSERVER_PROCESS_H
#define KL_COMPAT_PSERVER_PROCESS_H

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
    const char *listen, *advertise; /* as in kl_loop_listen */
    int64_t index;                  /* if negative, one is claimed in etcd, with the next four */
    const char *endpoints;
    int64_t server_count, ttl_s;
    uint64_t dial_timeout_ms; /* how long etcd may be out of reach before that is said */
    const char *folder;       /* of the checkpoints */
    bool folder_is_default;   /* Then it is made for this user alone, and may have other jobs' files. */
    uint64_t checkpoint_interval_ms;
    kl_log info, warning;
    const volatile sig_atomic_t *stop;
} kl_standalone_options;

/* Serves until *stop is set, and then saves and frees its index; or fails once the index is another's, or if
 * it should restore a checkpoint and cannot. */
kl_code kl_standalone_serve(const kl_standalone_options *options, kl_error *err);

#endif
