#include "net/unix_socket.h"

#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(2 * sizeof(int))];
} control;

static int open_named(const char *host, int port, bool listening) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "kilter/%.64s/%d", host, port);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || !(listening ? bind : connect)(fd, (struct sockaddr *)&name, size)) return fd;
    close(fd);
    return -1;
}

int kl_unix_socket_bind(const struct sockaddr *bound) {
    kl_address address = kl_address_of(bound);
    return open_named(address.host, address.port, true);
}

/* The route to an address of this host starts at that same address. No packet is sent. */
static bool is_this_host(const struct sockaddr *target, socklen_t size) {
    kl_address own;
    return kl_is_loopback(target) ||
           (!kl_address_route_source(target, size, &own) && !strcmp(own.host, kl_address_of(target).host));
}

/* Any user can bind a name in the abstract namespace, and could then stand between us and the listener. */
static bool is_of_this_user(int fd) {
    struct ucred peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
           peer.uid == geteuid();
}

int kl_unix_socket_connect(const struct sockaddr *target, socklen_t size) {
    if (!is_this_host(target, size)) return -1;
    kl_address address = kl_address_of(target);
    int fd = open_named(address.host, address.port, false);
    if (fd < 0 && target->sa_family == AF_INET) fd = open_named("0.0.0.0", address.port, false);
    if (fd < 0) fd = open_named("::", address.port, false);
    if (fd < 0 || is_of_this_user(fd)) return fd;
    close(fd);
    return -1;
}

bool kl_unix_socket_send(int fd, kl_span bytes, const int passed[2]) {
    control extra = {
        .header = {.cmsg_len = CMSG_LEN(2 * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&extra.header), passed, 2 * sizeof(int));
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes.data, bytes.size},
                             .msg_iovlen = 1,
                             .msg_control = &extra,
                             .msg_controllen = sizeof extra};
    ssize_t sent = passed[0] < 0 ? -1 : sendmsg(fd, &message, MSG_NOSIGNAL);
    if (sent < 0) sent = send(fd, bytes.data, bytes.size, MSG_NOSIGNAL);
    return sent == (ssize_t)bytes.size;
}

ssize_t kl_unix_socket_receive(int fd, void *buffer, size_t size, int passed[2]) {
    control extra;
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, size},
                             .msg_iovlen = 1,
                             .msg_control = &extra,
                             .msg_controllen = sizeof extra};
    ssize_t got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    const struct cmsghdr *header = got < 0 ? NULL : CMSG_FIRSTHDR(&message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) return got;
    for (size_t i = 0; i < 2 && CMSG_LEN((i + 1) * sizeof(int)) <= header->cmsg_len; i++) {
        int received;
        memcpy(&received, CMSG_DATA(header) + i * sizeof(int), sizeof received);
        if (passed[i] < 0)
            passed[i] = received;
        else
            close(received);
    }
    return got;
}
