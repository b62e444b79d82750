/* address_probe.h: finds out whether an address is ours, whether anything listens there, and how it is
 * reached. Each function blocks on the resolver if the host is a name. */
#ifndef KL_NET_ADDRESS_PROBE_H
#define KL_NET_ADDRESS_PROBE_H

#include <stdbool.h>

#include "net/address.h"

/* Connects and hangs up. Returns KL_EAGAIN if that fails or takes over a second, or if `cancel_fd` is
 * readable. */
kl_code kl_probe(const kl_address *address, int cancel_fd, kl_error *err);
bool kl_is_this_machine(const kl_address *address);
/* Returns where to listen in order to be reached at `address`: that address if it is certainly ours, and
 * otherwise the wildcard. */
kl_address kl_listening_address(const kl_address *address);
/* Finds this machine's address on the route to `peer`. It has no port. */
kl_code kl_address_towards(const kl_address *peer, kl_address *own, kl_error *err);

#endif
