#include "net/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An IPv6 address may end in its interface, as in fe80::1%eth0. */
static bool is_literal(int family, const char *host) {
    char bare[INET6_ADDRSTRLEN + 1];
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(host, family == AF_INET6 ? "%" : ""), host);
    return inet_pton(family, bare, &(struct in6_addr){0}) == 1;
}

bool kl_address_is_numeric(const kl_address *address) {
    return is_literal(AF_INET, address->host) || is_literal(AF_INET6, address->host);
}

/* A host of digits and dots that is no IPv4 address is refused, since the resolver would read "127.1" as one.
 */
static bool is_host(const char *host, bool bracketed) {
    for (const char *c = host; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr(strchr(host, ':') ? "-._:%" : "-._", *c)) return false;
    if (bracketed || strchr(host, ':')) return is_literal(AF_INET6, host);
    return host[strspn(host, "0123456789.")] || is_literal(AF_INET, host);
}

kl_code kl_address_parse(const char *text, kl_address *out, kl_error *err) {
    const char *host = text, *rest = strchr(text, ':');
    size_t length;
    if (*text == '[') {
        length = strcspn(++host, "]");
        rest = host[length] ? host + length + 1 : "?";
    } else {
        if (!rest || strchr(rest + 1, ':')) rest = text + strlen(text);
        length = (size_t)(rest - text);
    }
    size_t digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
    long port = digits && digits <= 5 && !rest[digits + 1] ? strtol(rest + 1, NULL, 10) : *rest ? -1 : 0;
    snprintf(out->host, sizeof out->host, "%.*s", (int)length, host);
    if (length >= sizeof out->host || !is_host(out->host, *text == '[') || port < 0 || port > 65535)
        return kl_fail(err, KL_EINVAL, 0, "'%s' is no address: %swrite HOST, HOST:PORT or [IPV6]:PORT", text,
                       length ? "" : "the host is empty; ");
    out->port = (int)port;
    return KL_OK;
}

kl_address_text kl_address_format(const kl_address *address) {
    kl_address_text out;
    snprintf(out.text, sizeof out.text, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d", address->host,
             address->port);
    return out;
}

kl_code kl_address_resolve_all(const kl_address *address, int flags, struct addrinfo **found, kl_error *err) {
    char port[8];
    snprintf(port, sizeof port, "%d", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    int problem = getaddrinfo(address->host, port, &hints, found);
    if (!problem) return KL_OK;
    *found = NULL;
    return kl_fail(err, KL_EUNAVAILABLE, 0, "resolve %s: %s", address->host, gai_strerror(problem));
}

kl_code kl_address_resolve(const kl_address *address, struct sockaddr_storage *out, kl_error *err) {
    struct addrinfo *found;
    if (kl_address_resolve_all(address, 0, &found, err)) return kl_error_code(err);
    memcpy(out, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return KL_OK;
}

/* Connecting a datagram socket only chooses a route. */
int kl_address_route_source(const struct sockaddr *peer, socklen_t size, kl_address *own) {
    struct sockaddr_storage source;
    memset(&source, 0, sizeof source); /* clang-tidy sees neither an initialiser nor getsockname fill it. */
    int fd = socket(peer->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool found = fd >= 0 && !connect(fd, peer, size) &&
                 !getsockname(fd, (struct sockaddr *)&source, &(socklen_t){sizeof source});
    int cause = found ? 0 : errno;
    if (fd >= 0) close(fd);
    *own = found ? kl_address_of((struct sockaddr *)&source) : (kl_address){0};
    own->port = 0;
    return cause;
}

kl_address kl_address_of(const struct sockaddr *socket) {
    const struct sockaddr_in *v4 = (const void *)socket;
    const struct sockaddr_in6 *v6 = (const void *)socket;
    bool is_v6 = socket->sa_family == AF_INET6;
    kl_address address = {.port = ntohs(is_v6 ? v6->sin6_port : v4->sin_port)};
    inet_ntop(socket->sa_family, is_v6 ? (const void *)&v6->sin6_addr : &v4->sin_addr, address.host,
              sizeof address.host);
    return address;
}

bool kl_is_loopback(const struct sockaddr *socket) {
    if (socket->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)socket)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *v6 = &((const struct sockaddr_in6 *)socket)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(v6) || (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
}

static const struct sockaddr *find_reachable(const struct ifaddrs *all, int family) {
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        const struct sockaddr *socket = one->ifa_addr;
        if (!socket || socket->sa_family != family) continue;
        if ((one->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
        if (family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)socket)->sin6_addr))
            return socket;
    }
    return NULL;
}

/* Whoever listens on :: is reached over IPv4 as well. */
void kl_address_replace_wildcard(kl_address *address) {
    struct in6_addr parsed;
    bool v6 = inet_pton(AF_INET6, address->host, &parsed) == 1 && IN6_IS_ADDR_UNSPECIFIED(&parsed);
    if (!v6 && strcmp(address->host, "0.0.0.0") != 0) return;
    snprintf(address->host, sizeof address->host, v6 ? "::1" : "127.0.0.1");
    struct ifaddrs *all;
    if (getifaddrs(&all)) return;
    const struct sockaddr *found = v6 ? find_reachable(all, AF_INET6) : NULL;
    if (!found) found = find_reachable(all, AF_INET);
    if (found) snprintf(address->host, sizeof address->host, "%s", kl_address_of(found).host);
    freeifaddrs(all);
}
