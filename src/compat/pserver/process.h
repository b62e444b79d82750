/* process.h: runs a standalone pserver with real sockets, files and etcd. */
#ifndef KL_COMPAT_PSERVER_PROCESS_H
#define KL_COMPAT_PSERVER_PROCESS_H

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
    const char *listen, *advertise; /* These are as in kl_loop_listen. */
    int64_t index; /* If this is negative, an index is claimed in etcd, using the next four fields. */
    const char *endpoints;
    int64_t server_count, ttl_s;
    uint64_t dial_timeout_ms; /* An outage of etcd is logged once it has lasted this long. */
    const char *folder;       /* The checkpoints go here. */
    /* The default folder is made for this user alone, and may hold other jobs' files. */
    bool folder_is_default;
    uint64_t checkpoint_interval_ms;
    kl_log info, warning;
    const volatile sig_atomic_t *stop;
} kl_standalone_options;

/* Serves until *stop is set, and then saves and releases its index. Fails if another server takes the index,
 * or if it should restore a checkpoint and cannot. */
kl_code kl_standalone_serve(const kl_standalone_options *options, kl_error *err);

#endif
