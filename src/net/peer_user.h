/* peer_user.h: which user is at the other end of a TCP connection within this machine. Any thread may call.
 */
#ifndef KL_NET_PEER_USER_H
#define KL_NET_PEER_USER_H

#include <stdbool.h>
#include <sys/types.h>

/* Gives the user who made the peer's socket. False if the kernel does not tell, as when the peer is in
 * another network namespace or has closed its socket. */
bool kl_tcp_peer_user(int fd, uid_t *out);

#endif
