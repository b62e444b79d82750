/* TCP has no SO_PEERCRED, so this looks up the peer's own socket with sock_diag(7), as `ss` does. */
#include "net/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} socket_address;

/* The peer's socket has this one's two ends, swapped. */
static bool describe_peer_socket(int fd, struct inet_diag_req_v2 *out) {
    socket_address own = {0}, peer = {0};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) ||
        getpeername(fd, &peer.any, &(socklen_t){sizeof peer}))
        return false;
    *out = (struct inet_diag_req_v2){.sdiag_family = (uint8_t)own.any.sa_family,
                                     .sdiag_protocol = IPPROTO_TCP,
                                     .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    if (own.any.sa_family == AF_INET6) {
        out->id.idiag_sport = peer.v6.sin6_port;
        out->id.idiag_dport = own.v6.sin6_port;
        memcpy(out->id.idiag_src, &peer.v6.sin6_addr, sizeof peer.v6.sin6_addr);
        memcpy(out->id.idiag_dst, &own.v6.sin6_addr, sizeof own.v6.sin6_addr);
    } else {
        out->id.idiag_sport = peer.v4.sin_port;
        out->id.idiag_dport = own.v4.sin_port;
        out->id.idiag_src[0] = peer.v4.sin_addr.s_addr;
        out->id.idiag_dst[0] = own.v4.sin_addr.s_addr;
    }
    return true;
}

/* The kernel has answered by the time send returns. The reply is cut off after the part that is needed. */
static bool find_socket(const struct inet_diag_req_v2 *wanted, struct inet_diag_msg *out) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        *wanted};
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply = {0};
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0) return false;
    bool answered = send(fd, &request, sizeof request, 0) == sizeof request &&
                    recv(fd, &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply;
    close(fd);
    *out = reply.body;
    return answered && reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
}

bool kl_tcp_peer_user(int fd, uid_t *out) {
    struct inet_diag_req_v2 wanted;
    struct inet_diag_msg found;
    if (!describe_peer_socket(fd, &wanted) || !find_socket(&wanted, &found)) return false;
    /* With no such connection, the kernel gives whatever listens on that port. A socket that has been closed
     * has no inode, and may be reported as root's. */
    if (found.idiag_state == TCP_LISTEN || !found.idiag_inode) return false;
    *out = found.idiag_uid;
    return true;
}
