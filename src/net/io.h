/* io.h: all that a state machine knows of the world, and all that it can do to it.
 *
 * A driver hands the machine one event at a time, with the time; the machine answers with actions, none of
 * which blocks or calls back before the event is over. net/loop.h drives machines for real, and the simulator
 * from a seed. */
#ifndef KL_NET_IO_H
#define KL_NET_IO_H

#include "base/blob.h"
#include "base/codec.h"
#include "base/thread_pool.h"
#include "storage/storage.h"

enum { KL_MAX_HEAD_BYTES = 64 << 20 };

/* Ticks slow down once a machine has been idle for a while: outside its ticks, it has sent nothing, started
 * no I/O task, and had no connection end. Heartbeats thus keep no machine awake. */
enum { KL_TICK_US = 20000, KL_REST_AFTER_US = 1000000, KL_RESTING_TICK_US = 210000 };

/* A connection, which delivers frames in order until it closes. Valid until the machine closes it, or is told
 * that it closed. */
typedef struct {
    void *tag;         /* the machine's */
    uint64_t moved_us; /* when bytes last went either way, or it was opened */
} kl_conn;

/* Bulk data, where it lies. Without an owner, it must stay until the peer answers or the connection is
 * closed. With one, it must not change while the owner has other references. */
typedef struct {
    void *data;
    size_t size;
    kl_blob *owner;
} kl_piece;

typedef KL_LIST(kl_piece) kl_pieces;

/* Appends, joining neighbours. False if out of memory. */
bool kl_pieces_add(kl_pieces *pieces, void *data, size_t size, kl_blob *owner);
uint64_t kl_pieces_size(const kl_pieces *pieces);

/* A small head that says what it is, and perhaps a large body. */
typedef struct {
    kl_span head;
    uint64_t body_bytes;
    /* The body, if it is whole in the sender's memory already: in `place`, keeping its pieces' one owner
     * saves the copy. It is read-only, and each piece is aligned as its place in the body is, up to 8 bytes.
     */
    const kl_pieces *lent;
} kl_frame;

/* Work on storage, in the background. `run` may be on another thread, and touches only what the machine
 * leaves alone meanwhile. `done` is an event; it never comes if the machine ends first. */
typedef struct kl_io_task kl_io_task;
struct kl_io_task {
    void (*run)(kl_io_task *io_task, kl_storage *storage);
    void (*done)(kl_io_task *io_task);
    void *context;
    bool busy;    /* the driver's: from the start until just before `done` */
    kl_code code; /* for `run` to set */
    kl_error err;
};

typedef struct kl_io kl_io;
struct kl_io {
    uint64_t now_us;  /* stands still while the machine is held up or frozen, so that its peers do not seem
                         silent */
    uint64_t wall_us; /* only for reports */
    kl_log log;
    kl_thread_pool *thread_pool; /* for its events, or else for one I/O task at a time; may be NULL */
    uint32_t broken_rules;       /* of proto/rule_switches.h; 0 but in the simulator */

    /* Frames may be sent at once. A failure comes as `closed`; NULL only if out of memory. */
    kl_conn *(*connect)(kl_io *, const char *address);
    /* Copies the head. `body` may be NULL. A failure comes as `closed`. */
    void (*send)(kl_io *, kl_conn *, kl_span head, const kl_pieces *body);
    /* What has not left yet is dropped. */
    void (*close)(kl_io *, kl_conn *);
    void (*start)(kl_io *, kl_io_task *);
    /* Microseconds that never stand still, to time work with. */
    uint64_t (*stopwatch)(kl_io *);

    /* ENOMEM or EMFILE once a connection has failed for this process's own lack of memory or descriptors,
     * for which no peer is to blame. Until then it is 0. */
    int shortage;
};

typedef struct kl_machine kl_machine;
struct kl_machine {
    /* A frame with a body has begun: fill `into` with exactly its size, or leave it empty to skip the body,
     * or close the connection. NULL if the machine takes no bodies. */
    void (*place)(kl_machine *, kl_conn *, const kl_frame *, kl_pieces *into);
    /* The frame is whole. A connection that a peer opened is first seen here or in `place`, with no tag. */
    void (*receive)(kl_machine *, kl_conn *, const kl_frame *);
    /* `cause` is an errno: ECONNRESET if the peer closed it, EPROTO if it spoke something else, or one
     * of net/handshake.h. */
    void (*closed)(kl_machine *, kl_conn *, int cause);
    void (*tick)(kl_machine *);
};

#endif
