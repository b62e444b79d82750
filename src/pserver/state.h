/* state.h: what the files of the server's machine share. */
#ifndef KL_PSERVER_STATE_H
#define KL_PSERVER_STATE_H

#include <stdatomic.h>

#include "checkpoint/block_file.h"
#include "pserver/server.h"
#include "pserver/staging.h"

/* A worker's connection, or another server's. It has one request open at a time. */
typedef struct {
    kl_conn *conn;
    kl_buf head;    /* of a request that waits for a commit */
    kl_pieces body; /* it holds their one owner */
    uint64_t body_bytes;
    kl_reply_status verdict; /* on a push whose body was skipped */
} kl_session;

/* A server that partitions are being copied from. */
typedef struct {
    kl_conn *conn;
    bool waiting;
    uint32_t next;   /* the first partition that this round has yet to finish */
    bool resuming;   /* it has been begun, */
    int64_t version; /* at this version */
    uint64_t asked_us;
} kl_transfer_source;

/* Partitions on their way here. They are kept apart until the next FENCE. */
typedef struct {
    kl_map from, to;
    uint32_t position; /* in `to` */
    kl_part *parts;
    int64_t *versions; /* that each part has got to */
    kl_transfer_source lenders[KL_MAX_SERVERS];
    uint32_t waiting, rounds;
    uint64_t round_bytes, earlier_round_bytes;
    kl_buf chain;     /* once the last round has begun, */
    kl_commit commit; /* and its last */
    bool complete;
} kl_copy;

typedef struct {
    const kl_table *table;
    const uint64_t *keys;
    size_t count;
    float *rows;
} kl_shard_lookup;

struct kl_pserver {
    kl_machine machine; /* first, so that a machine is its server */
    kl_io *io;
    kl_pserver_config config;
    kl_link link;
    kl_budget budget;

    kl_spec *spec;
    kl_generation fenced;    /* the newest heard of; requests are served only once it is installed */
    kl_generation installed; /* 0: nothing is held */
    kl_map map;
    uint32_t position; /* in the map */
    kl_part *parts;    /* one for each of the spec's partitions */
    kl_commit commit;  /* the last applied */
    kl_buf chain;      /* as many commits as another holder can be behind */
    kl_staging stage;
    size_t failed_allocations; /* the process's count, when work on the current frame began */
    kl_sum_room rooms[KL_MAX_THREADS];

    KL_LIST(kl_session *) sessions;
    kl_buf sections; /* scratch for replies */
    KL_LIST(kl_shard_lookup) lookups;
    kl_pieces pieces;

    struct {
        kl_io_task io_task; /* while it is busy, `parts` and `map` are its own */
        atomic_bool cancelled;
        kl_checkpoint_name checkpoint;
        kl_buf chain, queued; /* `queued` is a later INSTALL, which waits for the I/O task */
    } restore;

    struct {
        kl_io_task io_task;
        kl_checkpoint_name name;
        kl_block_writer *writer,
            *flushing; /* the second is the I/O task's; it may be of a save that was abandoned */
    } save;

    kl_copy *copy;
    kl_generation transfer; /* in this one, snapshots are for other servers */
};

static inline bool kl_pserver_is_serving(const kl_pserver *s) {
    return s->installed && s->installed == s->fenced;
}

/* partitions.c: the partitions. */
void kl_pserver_install(kl_pserver *s, const kl_frame *frame, const kl_message *install);
void kl_pserver_measure(kl_pserver *s, const kl_message *measure);
bool kl_pserver_commit(kl_pserver *s, kl_span commit); /* false: refused, and nothing is held any more */
void kl_pserver_wipe(kl_pserver *s);
/* Ends the job, since another server would run out as well. It rewrites `err`. */
void kl_pserver_fail_for_memory(kl_pserver *s, kl_error *err);
/* Call it at once when a frame could not be carried out. The frame may have been invalid, or an allocation
 * may have failed, which ends the job. `failed_allocations` tells the two apart. */
void kl_pserver_check_memory(kl_pserver *s);
kl_code kl_pserver_learn_the_job(kl_pserver *s, const char *spec, kl_error *err);

/* transfer_receive.c: getting partitions from other servers. */
void kl_pserver_copy(kl_pserver *s, const kl_message *order);
/* Ends the copy, if there is one. If it is complete and `adopt`, its partitions are now held. */
void kl_pserver_end_copy(kl_pserver *s, bool adopt);
kl_transfer_source *kl_pserver_lender(const kl_pserver *s, const kl_conn *conn); /* or NULL */
void kl_pserver_on_fetched(kl_pserver *s, kl_transfer_source *lender, const kl_frame *frame);
void kl_pserver_lose_lender(kl_pserver *s, kl_transfer_source *lender);
void kl_pserver_watch_lenders(kl_pserver *s);

/* transfer_send.c: the other side of that. A FETCH lists wants, and its reply has blocks. */
typedef struct {
    uint32_t partition;
    int64_t since;
    bool resuming;
} kl_want;
typedef struct {
    uint32_t partition;
    int64_t version; /* of the snapshot, in the block that begins it */
    kl_span bytes;   /* none: the partition is finished */
} kl_lent;
void kl_want_codec(kl_codec *codec, kl_want *want);
bool kl_lent_read(kl_reader *in, kl_lent *lent);
bool kl_pserver_send_transfer(kl_pserver *s, kl_span wants,
                              kl_buf *blocks); /* false: it is no valid request */

/* requests.c: the workers. */
void kl_pserver_place(kl_pserver *s, kl_conn *conn, const kl_frame *frame, kl_pieces *into);
void kl_pserver_request(kl_pserver *s, kl_conn *conn, const kl_frame *frame);
void kl_pserver_serve_waiting(kl_pserver *s);
void kl_pserver_forget_session(kl_pserver *s, kl_session *session);

/* checkpoint.c: checkpoints. */
void kl_pserver_save(kl_pserver *s, const kl_message *save);
void kl_pserver_abandon_snapshots(kl_pserver *s); /* the save's, or those lent */
void kl_pserver_free_writer(kl_block_writer *writer);

/* Replaces the body of a compressed push. False if it does not fit its sections, or in memory. */
bool kl_pserver_unpack(kl_pserver *s, const kl_message *push, kl_session *session);

#endif
