/* server.h: a parameter server, as a state machine (net/io.h). It holds partitions of the model, stages the
 * gradients that workers push, and applies them when the master commits a step. Only one thread at a time may
 * call. */
#ifndef KL_PSERVER_SERVER_H
#define KL_PSERVER_SERVER_H

#include "pserver/config.h"

/* The caller owns the result, which is NULL if out of memory. */
kl_pserver *kl_pserver_new(kl_io *io, const kl_pserver_config *config);
void kl_pserver_free(kl_pserver *server); /* Call it once the driver has stopped. It accepts NULL. */
kl_machine *kl_pserver_machine(kl_pserver *server);
/* The link's `ended` tells the caller to stop. */
kl_link *kl_pserver_link(kl_pserver *server);
/* Asks the master to move the server's partitions elsewhere, and then to release it. */
void kl_pserver_drain(kl_pserver *server);
/* Tells the server which master the store names as the leader. */
void kl_pserver_follow(kl_pserver *server, const kl_leader *leader);

#endif
