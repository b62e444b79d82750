/* connection.h: one connection of a loop: the handshake, and then frames in both directions, perhaps inside
 * TLS. Only the loop's thread may call.
 *
 * Between processes of one host the socket is a Unix socket (unix_socket.h), and large bodies stay in shared
 * memory (shm_transport.h). */
#ifndef KL_NET_CONNECTION_H
#define KL_NET_CONNECTION_H

#include "net/framing.h"
#include "net/handshake.h"
#include "net/loop_state.h"
#include "net/resolver.h"
#include "net/send_queue.h"

typedef struct kl_connection {
    kl_conn conn; /* It comes first, so that the machine's handle can be cast to its connection. */
    kl_loop_state *loop;
    TAILQ_ENTRY(kl_connection) entry; /* Until it has ended, it is in the loop's list for its stage. */
    kl_connection_stage stage;
    bool accepted;
    uint64_t since_us; /* When it was accepted, or when the current address was first tried. */
    int cause;         /* The errno of a failure that the machine has yet to hear of. */
    uv_tcp_t tcp;      /* libuv accepts a Unix socket in this handle too. */
    int fd;

    bool unix_socket, awaits_offer;
    int passed[2]; /* The descriptors that came with the peer's offer of shared memory, until it is read. */
    kl_lender_end *lender;
    kl_blob *view; /* Our mapping of the peer's shared memory. */

    /* The dialer uses these three until the socket is connected. `target` is NULL during the lookup. */
    kl_resolver *lookup;
    const struct addrinfo *target;
    uv_connect_t connecting;

    kl_handshake handshake;
    kl_tls *tls; /* This is NULL if the connection is not encrypted. */
    kl_deframer deframer;
    kl_send_queue sending;
    bool paused; /* Nothing is read until the peer has taken more of the replies that it asked for. */
} kl_connection;

/* Makes a connection with an unconnected socket, which the loop owns. Returns NULL if out of memory. */
kl_connection *kl_connection_new(kl_loop_state *loop, bool accepted);
/* Starts the handshake, once the socket is connected. */
void kl_connection_begin(kl_connection *c);
/* This is kl_io's `send`. Frames wait until the peer has proved that it knows the secret. */
void kl_connection_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body);
/* Closes the socket, and frees the connection later in the turn. Only then does the machine hear of a nonzero
 * cause, so it is never called back from inside one of its own actions. A second call does nothing. */
void kl_connection_end(kl_connection *c, int cause);

/* Keeps forked children from inheriting the socket. Call it as soon as the socket has a descriptor. */
void kl_connection_guard_socket(kl_connection *c);
/* With these the dialer replaces the socket, to try another address. If the connection has ended by the time
 * of `closed`, that callback must free it. */
void kl_connection_close_socket(kl_connection *c, uv_close_cb closed);
void kl_connection_open_socket(kl_connection *c);
void kl_connection_free(kl_connection *c);

#endif
