/* address_probe.h: small questions about addresses. Each blocks on the resolver if the host is a name. */
#ifndef KL_NET_ADDRESS_PROBE_H
#define KL_NET_ADDRESS_PROBE_H

#include <stdbool.h>

#include "net/address.h"

/* Connects and hangs up. KL_EAGAIN if that fails, takes over a second, or cancel_fd is readable. */
kl_code kl_probe(const kl_address *address, int cancel_fd, kl_error *err);
bool kl_is_this_machine(const kl_address *address);
/* Where to listen so as to be reached at `address`: just there if it is ours for certain, else everywhere. */
kl_address kl_listening_address(const kl_address *address);
/* This machine's address on the route to `peer`, with no port. */
kl_code kl_address_towards(const kl_address *peer, kl_address *own, kl_error *err);

#endif
