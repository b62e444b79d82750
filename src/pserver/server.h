/* server.h: a parameter server, as a state machine. */
#ifndef KL_PSERVER_SERVER_H
#define KL_PSERVER_SERVER_H

#include "pserver/config.h"

/* NULL if out of memory. */
kl_pserver *kl_pserver_new(kl_io *io, const kl_pserver_config *config);
void kl_pserver_free(kl_pserver *server); /* once its driver has stopped; accepts NULL */
kl_machine *kl_pserver_machine(kl_pserver *server);
/* Its `ended` says when to stop. */
kl_link *kl_pserver_link(kl_pserver *server);
/* An event: hand the partitions over, and leave. */
void kl_pserver_drain(kl_pserver *server);
/* An event: the store names this leader. */
void kl_pserver_follow(kl_pserver *server, const kl_leader *leader);

#endif
