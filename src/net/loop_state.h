/* loop_state.h: what the files of the loop share. loop.c has the time, and io_tasks.c the disk work;
 * listener.c and dialer.c open connections; connection.c takes them through the handshake and reads them;
 * send_queue.c writes them. Between processes of one host, the socket is that of unix_socket.h, and large
 * bodies go by shm_transport.h. */
#ifndef KL_NET_LOOP_STATE_H
#define KL_NET_LOOP_STATE_H

#include <pthread.h>
#include <sys/queue.h>
#include <uv.h>

#include "base/thread.h"
#include "kernels/parallel_ops.h"
#include "net/framing.h"
#include "net/handshake.h"
#include "net/loop.h"
#include "net/resolver.h"
#include "net/shm_transport.h"
#include "net/tls.h"

enum { KL_INPUT_BYTES = 256 << 10 };

typedef struct kl_writing kl_writing;
typedef struct kl_connection kl_connection;
TAILQ_HEAD(kl_connections, kl_connection);

struct kl_connection {
    kl_conn conn; /* first, so that a conn is its connection */
    kl_loop *loop;
    TAILQ_ENTRY(kl_connection) entry; /* in the loop's list for its stage, until it has ended */
    enum {
        KL_DIALING,  /* ours, until the peer has proved itself */
        KL_STRANGER, /* the peer's, likewise: the machine knows nothing of it */
        KL_PROVED,
        KL_ENDED, /* the handle is closing */
    } stage;
    bool accepted;
    uint64_t since_us; /* when it was accepted, or the current address was first tried */
    int cause;         /* of a failure that the machine has yet to hear of */
    uv_tcp_t tcp;      /* libuv takes any stream socket for one */
    int fd;

    /* On a Unix socket. */
    bool unix_socket, awaits_offer;
    int passed[2]; /* the descriptors that came with the offer, until it is read */
    kl_lender_end *lender;
    kl_blob *view; /* of the peer's shared memory */

    /* Until it is connected. */
    kl_resolver *lookup;
    const struct addrinfo *target; /* NULL until the lookup is done */
    uv_connect_t connecting;

    kl_handshake handshake;
    kl_tls *tls; /* NULL if it is plain */
    kl_deframer deframer;
    bool paused; /* it is not read until the peer has taken more of what it asked for */

    STAILQ_HEAD(, kl_writing) waiting; /* frames that wait for the handshake, or to be encrypted */
    uint64_t waiting_bytes;
    size_t copied_bytes; /* held by all the frames that have not left */
    size_t queued_bytes; /* in libuv, when last looked at */
    bool flushing;       /* libuv has encrypted bytes of ours */
};

enum { KL_MOST_IO_TASKS = 16 }; /* A machine has a fixed few, and runs each at most once at a time. */

typedef struct {
    kl_loop *loop;
    kl_io_task *io_task; /* It is NULL while the runner is vacant. */
    kl_thread thread;
    atomic_bool finished;
} kl_io_task_runner;

struct kl_loop {
    kl_io io; /* first, likewise */
    uv_loop_t uv;
    uv_timer_t timer;
    uv_async_t wake;
    uv_tcp_t listener, unix_socket_listener;
    bool only_tcp;
    kl_storage *storage;
    kl_machine *machine; /* NULL while closing */
    uint64_t real_us, complaint_us, trim_us, active_us;
    bool ticking, resting;
    bool stirred;    /* this turn has had an event */
    int short_waits; /* in a row */

    kl_io_task_runner runners[KL_MOST_IO_TASKS];

    pthread_mutex_t mutex; /* over these two */
    kl_access access;
    bool has_access;

    struct kl_connections connections[KL_ENDED]; /* by stage, oldest first */
    size_t counts[KL_ENDED];
    size_t most_connections;

    kl_lenders lenders;
    kl_pieces borrowed;    /* the body of the frame that is being delivered */
    kl_parallel_op copies; /* of that body */
    kl_buf note;           /* of the one that is being sent */

    kl_buf output; /* what a handshake or TLS has made, until kl_connection_flush */
    uint8_t input[KL_INPUT_BYTES], plain[KL_TLS_RECORD_BYTES];
};

void kl_loop_read_clock(kl_loop *loop);    /* at each event */
void kl_loop_note_activity(kl_loop *loop); /* as io.h has it, for the pace of the ticks */
/* Logs it, unless another complaint was logged a moment ago. */
void kl_loop_complain(kl_loop *loop, const kl_error *trouble);

void kl_io_tasks_start(kl_io *io, kl_io_task *io_task);
void kl_io_tasks_collect(kl_loop *loop); /* Tells the machine of those that have finished. */
void kl_io_tasks_await(kl_loop *loop);   /* Waits for all, and tells the machine nothing. */

kl_connection *kl_connection_new(kl_loop *loop, bool accepted); /* NULL if out of memory */
void kl_connection_open_socket(kl_connection *c);
void kl_connection_guard_socket(kl_connection *c); /* once it has a descriptor */
void kl_connection_close_socket(kl_connection *c, uv_close_cb closed);
void kl_connection_begin(kl_connection *c); /* once it is connected */
void kl_connection_pace(kl_connection *c);  /* pauses or resumes reading, by what is left to send */
/* The machine hears of a nonzero cause after the current event, and so never from inside an action. */
void kl_connection_end(kl_connection *c, int cause);
void kl_connection_free(kl_connection *c); /* once it has ended, and its socket has closed */

void kl_connection_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body);
void kl_connection_send_waiting(kl_connection *c);
void kl_connection_drop_waiting(kl_connection *c);
void kl_connection_flush(kl_connection *c); /* sends the loop's `output` as it is */

kl_conn *kl_dialer_connect(kl_io *io, const char *address);
void kl_dialer_advance(kl_loop *loop);
void kl_listener_drop_idlers(kl_loop *loop);

#endif
