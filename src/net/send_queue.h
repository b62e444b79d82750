/* send_queue.h: the frames that wait to be written to one socket. Only the loop's thread may call.
 *
 * A plain body goes to the kernel with no copy. With TLS it is encrypted a batch at a time, as the socket
 * takes it, so a frame of any size needs only one batch of memory.
 *
 * The functions return 0, or an errno for which the caller must close the socket. */
#ifndef KL_NET_SEND_QUEUE_H
#define KL_NET_SEND_QUEUE_H

#include <sys/queue.h>
#include <uv.h>

#include "net/io.h"
#include "net/tls_psk.h"

/* The owner sets the first three fields, and initialises `waiting`. */
typedef struct {
    uv_stream_t *stream;
    kl_buf *output; /* Handshake and TLS bytes are gathered here. Queues share it, so each call empties it. */
    /* Gets the stream's `data` and libuv's status when a write that did not finish at once has ended. */
    void (*on_written)(void *owner, int status);
    STAILQ_HEAD(, kl_write) waiting; /* These frames wait for the handshake, or to be encrypted. */
    uint64_t waiting_bytes;
    size_t copied_bytes; /* The frames that have not left hold this much memory of their own. */
    size_t queued_bytes; /* libuv had this much left to write when it was last asked. */
    bool flushing;       /* libuv is still writing bytes from `output`. */
} kl_send_queue;

/* Queues a frame, and sets *front to its first `front_bytes`, for the caller to fill. The rest is `body`,
 * which may be NULL. It is not copied, and its owners are held until it has left. */
int kl_send_queue_add(kl_send_queue *queue, size_t front_bytes, const kl_pieces *body, uint8_t **front);
/* Writes the waiting frames, through `tls` unless that is NULL. Call it again after each `on_written`. */
int kl_send_queue_write(kl_send_queue *queue, kl_tls *tls);
/* Writes `output` as it is, ahead of the waiting frames. If the socket is closing, it is discarded. */
int kl_send_queue_flush(kl_send_queue *queue);
/* Discards the waiting frames. libuv cancels the writes that it has when the socket closes. */
void kl_send_queue_clear(kl_send_queue *queue);

/* Turns the status of a write into an errno. A peer that hung up may first have said why, so that is no
 * failure here: the reader finds it, after the peer's last frames. */
static inline int kl_write_failure(int status) {
    return status == UV_EPIPE || status == UV_ECONNRESET ? 0 : -status;
}

#endif
