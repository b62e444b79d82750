/* resolver.h: resolves a host name on a detached thread, so that a slow name server blocks nobody. */
#ifndef KL_NET_RESOLVER_H
#define KL_NET_RESOLVER_H

#include "net/address.h"

typedef struct kl_resolver kl_resolver;

/* Starts a lookup, which the caller owns. A numeric host is done at once. Otherwise the resolver's thread
 * calls `wake` when it is done, unless the lookup has been closed. Returns NULL if out of memory. */
kl_resolver *kl_resolver_begin(const kl_address *address, void (*wake)(void *), void *context);
bool kl_resolver_is_done(const kl_resolver *lookup);
/* Call it once the lookup is done. Returns the addresses, which are valid until it is closed, or NULL and the
 * reason in `err`. */
const struct addrinfo *kl_resolver_result(const kl_resolver *lookup, kl_error *err);
void kl_resolver_close(kl_resolver *lookup); /* It may be called at any time, and accepts NULL. */

#endif
