/* resolver.h: resolves a host on a thread that nobody has to wait for. */
#ifndef KL_NET_RESOLVER_H
#define KL_NET_RESOLVER_H

#include <netdb.h>
#include <stdbool.h>

#include "net/address.h"

typedef struct kl_resolver kl_resolver;

/* A numeric host is done at once. Otherwise that thread calls `wake` when it is, unless the lookup has been
 * closed. NULL if out of memory. */
kl_resolver *kl_resolver_begin(const kl_address *address, void (*wake)(void *), void *context);
bool kl_resolver_is_done(const kl_resolver *lookup);
/* Once it is done: the addresses, lent until it is closed; or NULL, and the reason in `err`. */
const struct addrinfo *kl_resolver_result(const kl_resolver *lookup, kl_error *err);
void kl_resolver_close(kl_resolver *lookup); /* at any time; accepts NULL */

#endif
