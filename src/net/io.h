/* io.h: the interface between a state machine (the master, a server or a worker) and the outside world.
 *
 * A driver gives the machine one event at a time, along with the time. The machine answers with actions, none
 * of which blocks, or calls the machine back before the event is over. net/loop.h is the real driver, and the
 * simulator is another. */
#ifndef KL_NET_IO_H
#define KL_NET_IO_H

#include "base/blob.h"
#include "base/codec.h"
#include "base/thread_pool.h"
#include "storage/storage.h"

enum { KL_MAX_HEAD_BYTES = 64 << 20 };

/* Ticks slow down once a machine has been idle for KL_REST_AFTER_US. It is idle if, outside its ticks, it has
 * started no I/O task, had no connection end, and sent nothing but replies on untagged connections. So
 * neither heartbeats nor status queries keep it awake. */
enum { KL_TICK_US = 20000, KL_REST_AFTER_US = 1000000, KL_RESTING_TICK_US = 210000 };

/* A connection delivers frames in order until it closes. It is valid until the machine closes it, or is told
 * that it has closed. */
typedef struct {
    void *tag;         /* The machine may use this as it likes. */
    uint64_t moved_us; /* When bytes last went either way, or else when it was opened. */
} kl_conn;

/* A range of bulk data, which is not copied. If it has no owner, it must stay valid until the peer answers or
 * the connection is closed. If it has one, it must not change while the owner has other references. */
typedef struct {
    void *data;
    size_t size;
    kl_blob *owner;
} kl_piece;

typedef KL_LIST(kl_piece) kl_pieces;

/* Appends a piece, or extends the last one if the two are adjacent. Returns false if out of memory. */
bool kl_pieces_add(kl_pieces *pieces, void *data, size_t size, kl_blob *owner);
uint64_t kl_pieces_size(const kl_pieces *pieces);

/* A frame has a small head that says what it is, and may have a large body. */
typedef struct {
    kl_span head;
    uint64_t body_bytes;
    /* This is the body, if it already lies in the sender's shared memory, and otherwise NULL. In `place`, the
     * machine can avoid a copy by keeping a reference to the pieces' single owner. The pieces are read-only,
     * and each is as aligned as its offset in the body, up to 8 bytes. */
    const kl_pieces *lent;
} kl_frame;

/* Work on storage that runs in the background. `run` may be called on another thread, so it may touch only
 * what the machine leaves alone meanwhile. `done` is an ordinary event, which never comes if the machine ends
 * first. */
typedef struct kl_io_task kl_io_task;
struct kl_io_task {
    void (*run)(kl_io_task *io_task, kl_storage *storage);
    void (*done)(kl_io_task *io_task);
    void *context;
    bool busy;    /* The driver sets this from the start until just before `done`. */
    kl_code code; /* `run` leaves its result in these two. */
    kl_error err;
};

typedef struct kl_io kl_io;
struct kl_io {
    /* This clock stops while the process is frozen or held up, so that its peers do not seem silent. */
    uint64_t now_us;
    uint64_t wall_us; /* Use this only for reports. */
    kl_log log;
    /* The machine may use this during events, or else from one I/O task at a time. It may be NULL. */
    kl_thread_pool *thread_pool;
    uint32_t broken_rules; /* The simulator switches rules off here. See proto/rule_switches.h. */

    /* Frames may be sent on the new connection at once. A failure arrives later, as `closed`. Returns NULL
     * only if out of memory. */
    kl_conn *(*connect)(kl_io *, const char *address);
    /* Copies the head, but not the body, which may be NULL. A failure arrives later, as `closed`. */
    void (*send)(kl_io *, kl_conn *, kl_span head, const kl_pieces *body);
    /* Frames that have not been sent yet are dropped. */
    void (*close)(kl_io *, kl_conn *);
    void (*start)(kl_io *, kl_io_task *);
    /* Returns microseconds on a clock that never stops, for timing work. */
    uint64_t (*stopwatch)(kl_io *);

    /* ENOMEM or EMFILE once a connection has failed for this process's own lack of memory or descriptors,
     * for which no peer is to blame. Until then it is 0. */
    int shortage;
};

typedef struct kl_machine kl_machine;
struct kl_machine {
    /* A frame with a body has begun. The machine must fill `into` with pieces of exactly the body's size,
     * leave it empty to skip the body, or close the connection. This is NULL if the machine takes no bodies.
     */
    void (*place)(kl_machine *, kl_conn *, const kl_frame *, kl_pieces *into);
    /* A frame has arrived in full. The machine first sees a connection that a peer opened here or in `place`,
     * with no tag. */
    void (*receive)(kl_machine *, kl_conn *, const kl_frame *);
    /* `cause` is an errno: ECONNRESET if the peer closed the connection, EPROTO if it broke the protocol, or
     * one that net/handshake.h lists. */
    void (*closed)(kl_machine *, kl_conn *, int cause);
    void (*tick)(kl_machine *); /* This may be NULL. */
};

#endif
