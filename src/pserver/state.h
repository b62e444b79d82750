/* state.h: what the files of the server's machine share. */
#ifndef KL_PSERVER_STATE_H
#define KL_PSERVER_STATE_H

#include <stdatomic.h>

#include "checkpoint/block_file.h"
#include "pserver/config.h"
#include "pserver/staging.h"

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

    KL_LIST(struct kl_session *) sessions;
    kl_buf sections; /* scratch for replies */
    KL_LIST(struct kl_shard_lookup) lookups;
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

    struct kl_transfer *incoming;
    bool sending_partitions; /* in this one, snapshots are for other servers */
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
