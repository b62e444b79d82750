/* restart_state.h: a short JSON value that a launched command leaves for its own next start. The launcher
 * holds it in memory, so it outlasts the command and an etcd that is replaced, but not the pod. */
#ifndef KL_BASE_RESTART_STATE_H
#define KL_BASE_RESTART_STATE_H

#include <jansson.h>

#include "base/error.h"

#define KL_RESTART_STATE_VARIABLE "KILTER_MEMO" /* It holds the file's path. */

/* The launcher's side. A zeroed one is closed. */
typedef struct {
    int fd;
    char path[64];
} kl_restart_state;

kl_code kl_restart_state_open(kl_restart_state *restart_state, kl_error *err);
void kl_restart_state_close(kl_restart_state *restart_state);

/* The command reads its state with this. The caller owns it; it is NULL if there is none or no launcher. */
json_t *kl_restart_state_read(void);
/* Replaces the state, and releases `note`. It does nothing without a launcher. */
void kl_restart_state_write(json_t *note);

#endif
