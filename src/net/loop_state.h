/* loop_state.h: what the connections of one loop share: its clock, its lists of them, and scratch memory.
 * Only the loop's thread may use it, except where a field says otherwise.
 *
 * The loop is built in layers, each of which uses only those before it: this file and send_queue.h;
 * connection.h; dialer.h and listener.h; loop.h. */
#ifndef KL_NET_LOOP_STATE_H
#define KL_NET_LOOP_STATE_H

#include <pthread.h>
#include <sys/queue.h>
#include <uv.h>

#include "kernels/parallel_ops.h"
#include "net/shm_transport.h"
#include "net/tls_psk.h"

enum { KL_INPUT_BYTES = 256 << 10 };

typedef enum {
    KL_DIALING,  /* We opened the connection, and the peer has yet to prove that it knows the secret. */
    KL_STRANGER, /* The peer opened it, and has yet to prove that. The machine knows nothing of it. */
    KL_PROVED,
    KL_ENDED, /* Its socket is closing. */
} kl_connection_stage;

typedef struct {
    kl_io io; /* It comes first, so that a machine's `io` can be cast to the state. */
    uv_loop_t uv;
    uv_timer_t timer;
    uv_async_t wake; /* Any thread may signal it. */
    uv_tcp_t listener, unix_socket_listener;
    bool only_tcp;
    kl_machine *machine; /* This is NULL before the first turn, and once the loop is stopping. */
    uint64_t real_us, next_warning_us, active_us;
    bool ticking, resting;
    bool had_event; /* Something has happened in this turn. */

    pthread_mutex_t mutex; /* It guards the next two fields, which any thread may set. */
    kl_access access;
    bool has_access;

    TAILQ_HEAD(, kl_connection) connections[KL_ENDED]; /* Each stage has a list, with the oldest first. */
    size_t counts[KL_ENDED], most_connections;

    kl_lenders lenders;
    kl_pieces borrowed;    /* The body of the frame that is being delivered, if it is in shared memory. */
    kl_parallel_op copies; /* The copying of that body to where the machine wants it. */
    kl_buf note;           /* Where in shared memory the body of the frame that is being sent lies. */
    kl_buf output;         /* See kl_send_queue. */
    uint8_t input[KL_INPUT_BYTES], plain[KL_TLS_RECORD_BYTES];
} kl_loop_state;

/* Advances the machine's clock. Call it before giving the machine any event. */
void kl_loop_read_clock(kl_loop_state *loop);
/* Slows the ticks down, or brings them back to their usual pace. */
void kl_loop_set_resting(kl_loop_state *loop, bool resting);
/* Restarts the idle timer, after which ticks would slow down (KL_REST_AFTER_US). */
void kl_loop_note_activity(kl_loop_state *loop);
/* Logs the problem, unless another was logged in the last 10 s: peers could otherwise flood the log. */
void kl_loop_warn(kl_loop_state *loop, const kl_error *problem);

#endif
