/* dialer.h: opens a loop's connections, trying each address of the host in turn. Only the loop's thread may
 * call. */
#ifndef KL_NET_DIALER_H
#define KL_NET_DIALER_H

#include "net/loop_state.h"

/* This is kl_io's `connect`. */
kl_conn *kl_dialer_connect(kl_io *io, const char *address);
/* Acts on finished lookups and on addresses that stay silent. Call it at each tick and each wake-up. */
void kl_dialer_advance(kl_loop_state *loop);

#endif
