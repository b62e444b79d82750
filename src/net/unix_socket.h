/* unix_socket.h: a listener's Unix socket, by which processes of the same user on its host reach it.
 *
 * Its name is the listener's TCP address, in the abstract namespace. So it ends with its process, and is seen
 * from exactly the network namespace in which that address means this listener. */
#ifndef KL_NET_UNIX_SOCKET_H
#define KL_NET_UNIX_SOCKET_H

#include <sys/types.h>

#include "base/codec.h"
#include "net/address.h"

/* Both return a non-blocking descriptor, or -1 if TCP must be used. */
int kl_unix_socket_bind(const struct sockaddr *bound);
int kl_unix_socket_connect(const struct sockaddr *target, socklen_t size);

/* These send and receive bytes along with two descriptors. Sending leaves the descriptors out if they are -1,
 * or if the system refuses them. Receiving returns as read does, and sets only the entries that are still -1.
 */
bool kl_unix_socket_send(int fd, kl_span bytes, const int passed[2]);
ssize_t kl_unix_socket_receive(int fd, void *buffer, size_t size, int passed[2]);

#endif
