/* state.h: the state of a parameter server, which the files of its state machine share. Only the machine's
 * thread may touch it, except where a field says otherwise.
 *
 * The server is built in layers, each of which uses only those before it: staging.h; this file;
 * checkpoint_writer.h; transfer.h; partitions.h and requests.h; server.h. */
#ifndef KL_PSERVER_STATE_H
#define KL_PSERVER_STATE_H

#include <stdatomic.h>

#include "checkpoint/server_file.h"
#include "pserver/config.h"
#include "pserver/staging.h"

struct kl_pserver {
    kl_machine machine; /* It comes first, so that a machine can be cast to its server. */
    kl_io *io;
    kl_pserver_config config;
    kl_link link;
    kl_budget budget;

    kl_spec *spec;
    /* The newest generation that the server has heard of. It serves requests only once that is installed. */
    kl_generation fenced;
    kl_generation installed; /* The generation of its partitions, or 0 if it holds none. */
    kl_map map;
    uint32_t position; /* The server's own position in the map. */
    kl_part *parts;    /* There is one for each partition of the spec, held or not. */
    kl_commit commit;  /* The last commit that it applied. */
    /* Its latest commits. It keeps as many as another server can be behind, so that a recovery can bring that
     * one up to date. */
    kl_buf chain;
    kl_staging stage;
    size_t failed_allocations; /* The process's count of them when work on the current frame began. */
    kl_sum_room rooms[KL_MAX_THREADS];

    KL_LIST(struct kl_session *) sessions;
    kl_buf sections; /* This and the next two are scratch memory for replies. */
    KL_LIST(struct kl_shard_lookup) lookups;
    kl_pieces pieces;

    struct {
        kl_io_task io_task; /* While it is busy, only this task may touch `parts` and `map`. */
        atomic_bool cancelled;
        kl_checkpoint_name checkpoint;
        bool from_parent;
        kl_buf chain, queued; /* `queued` is a later INSTALL, which waits for the I/O task to end. */
    } restore;

    struct {
        kl_io_task io_task;
        kl_checkpoint_name name;
        /* `flushing` is the writer that the I/O task has. If it differs from `writer`, its save has been
         * abandoned. */
        kl_block_writer *writer, *flushing;
    } save;

    struct kl_transfer *incoming;
    /* The partitions' snapshots are being sent to other servers, so no checkpoint can be taken. */
    bool sending_partitions;
};

static inline bool kl_pserver_is_serving(const kl_pserver *s) {
    return s->installed && s->installed == s->fenced;
}

/* Takes the job's spec from the first order that has it. A later order must have the same. */
kl_code kl_pserver_set_spec(kl_pserver *s, const char *text, kl_error *err);
/* Fails the job, since any other server would run out of memory as well. It rewrites `err` with the remedy.
 */
void kl_pserver_fail_for_memory(kl_pserver *s, kl_error *err);
/* Call it at once when a frame could not be carried out. Either the frame was invalid, or an allocation
 * failed. In the second case this fails the job. */
void kl_pserver_check_memory(kl_pserver *s);

#endif
