/* address.h: parses, formats and resolves "host:port" and "[v6]:port". Any thread may call. */
#ifndef KL_NET_ADDRESS_H
#define KL_NET_ADDRESS_H

#include <stdbool.h>
#include <sys/socket.h>

#include "base/error.h"

typedef struct {
    char host[256]; /* An IPv6 address has no brackets here. */
    int port;       /* This is 0 if none was given. */
} kl_address;

/* It also accepts a host or an IPv6 address with no port. Anything else gives KL_EINVAL. */
kl_code kl_address_parse(const char *text, kl_address *out, kl_error *err);
void kl_address_format(const kl_address *address, char *text, size_t capacity);
/* Blocks on the resolver if the host is a name. */
kl_code kl_address_resolve(const kl_address *address, struct sockaddr_storage *out, kl_error *err);

kl_address kl_address_of(const struct sockaddr *socket);
bool kl_address_is_numeric(const kl_address *address);
bool kl_is_loopback(const struct sockaddr *socket);
/* 0.0.0.0 and :: become this machine's first address that others could reach, or failing that, loopback. */
void kl_address_replace_wildcard(kl_address *address);

#endif
