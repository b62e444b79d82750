/* listener.h: accepts the connections that others open, and limits their number. Only the loop's thread may
 * call. */
#ifndef KL_NET_LISTENER_H
#define KL_NET_LISTENER_H

#include "net/loop_state.h"

/* Does the work of kl_loop_listen, which has the contract. */
kl_code kl_listener_open(kl_loop_state *loop, const char *listen, const char *advertise, char *address,
                         size_t capacity, kl_error *err);
/* Closes the connections whose peers have taken too long over the handshake. Call it at each tick. */
void kl_listener_drop_idlers(kl_loop_state *loop);

#endif
