/* address.h: parses, formats and resolves "host:port" and "[v6]:port". Any thread may call. */
#ifndef KL_NET_ADDRESS_H
#define KL_NET_ADDRESS_H

#include <netdb.h>
#include <stdbool.h>
#include <sys/socket.h>

#include "base/error.h"

typedef struct {
    char host[256]; /* An IPv6 address has no brackets here. */
    int port;       /* This is 0 if none was given. */
} kl_address;

typedef struct {
    char text[sizeof(kl_address) + 8];
} kl_address_text;

/* It also accepts a host or an IPv6 address with no port. Anything else gives KL_EINVAL. */
kl_code kl_address_parse(const char *text, kl_address *out, kl_error *err);
kl_address_text kl_address_format(const kl_address *address);
/* Blocks on the resolver if the host is a name. */
kl_code kl_address_resolve(const kl_address *address, struct sockaddr_storage *out, kl_error *err);

/* Gives all of the host's addresses, which the caller frees with freeaddrinfo. `flags` are getaddrinfo's.
 * *found is NULL on failure. */
kl_code kl_address_resolve_all(const kl_address *address, int flags, struct addrinfo **found, kl_error *err);
/* Finds this machine's end of the route to `peer`, without sending a packet. Returns 0 or an errno. */
int kl_address_route_source(const struct sockaddr *peer, socklen_t size, kl_address *own);
kl_address kl_address_of(const struct sockaddr *socket);
bool kl_address_is_numeric(const kl_address *address);
bool kl_is_loopback(const struct sockaddr *socket);
/* 0.0.0.0 and :: become this machine's first address that others could reach, or failing that, loopback. */
void kl_address_replace_wildcard(kl_address *address);

#endif
