#include "net/address_probe.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/system_info.h"

enum { PATIENCE_MS = 1000 };

/* Returns an errno. */
static int connect_to(int fd, const struct sockaddr_storage *to, int cancel_fd) {
    if (!connect(fd, (const struct sockaddr *)to, sizeof *to)) return 0;
    if (errno != EINPROGRESS) return errno;
    struct pollfd fds[] = {{.fd = fd, .events = POLLOUT}, {.fd = cancel_fd, .events = POLLIN}};
    int cause = ETIMEDOUT;
    if (poll(fds, 2, PATIENCE_MS) > 0 && fds[0].revents)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    return cause;
}

kl_code kl_probe(const kl_address *address, int cancel_fd, kl_error *err) {
    struct sockaddr_storage to;
    if (kl_address_resolve(address, &to, err)) return err->code = KL_EAGAIN;
    int fd = socket(to.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int cause = fd < 0 ? errno : connect_to(fd, &to, cancel_fd);
    if (fd >= 0) close(fd);
    return cause ? kl_fail(err, KL_EAGAIN, cause, "nothing listens at %s", kl_address_format(address).text)
                 : KL_OK;
}

static bool is_same_host(const struct sockaddr *own, const struct sockaddr *other) {
    if (!own || own->sa_family != other->sa_family) return false;
    return (own->sa_family == AF_INET && kl_is_loopback(other)) ||
           !strcmp(kl_address_of(own).host, kl_address_of(other).host);
}

bool kl_is_this_machine(const kl_address *address) {
    if (!strcmp(address->host, kl_this_host().text)) return true;
    struct sockaddr_storage at;
    struct ifaddrs *all;
    if (kl_address_resolve(address, &at, &(kl_error){0}) || getifaddrs(&all)) return false;
    bool found = false;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next)
        found |= is_same_host(one->ifa_addr, (struct sockaddr *)&at);
    freeifaddrs(all);
    return found;
}

/* A name may stand for loopback here and for another address elsewhere, as Debian's host names do. */
kl_address kl_listening_address(const kl_address *address) {
    kl_address listening = *address;
    bool v6 = strchr(address->host, ':');
    bool certain = v6 || !strcmp(address->host, "localhost") || kl_address_is_numeric(address);
    if (!certain || !kl_is_this_machine(address))
        snprintf(listening.host, sizeof listening.host, "%s", v6 ? "::" : "0.0.0.0");
    return listening;
}

kl_code kl_address_towards(const kl_address *peer, kl_address *own, kl_error *err) {
    struct sockaddr_storage at;
    kl_address to = *peer;
    to.port = 9;
    if (kl_address_resolve(&to, &at, err)) return err->code;
    int cause = kl_address_route_source((struct sockaddr *)&at, sizeof at, own);
    return cause ? kl_fail(err, KL_EINVAL, cause, "find a route to %s", peer->host) : KL_OK;
}
