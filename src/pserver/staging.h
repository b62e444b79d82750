/* staging.h: holds gradients between their push and their commit, and sums them along the slot tree.
 *
 * An attempt is one worker's gradient for one node of the tree. Several attempts may cover the same slot, and
 * a commit chooses among them. Nothing touches the weights before that, so a worker that dies half way
 * through a push leaves no trace. Only one thread at a time may call, except for kl_staging_sum. */
#ifndef KL_PSERVER_STAGING_H
#define KL_PSERVER_STAGING_H

#include "params/partition.h"
#include "proto/message.h"

enum { KL_SUM_LEVELS = 11 }; /* This is enough for KL_MAX_SLOTS. */

typedef struct {
    uint32_t partition;
    kl_partition_update change; /* This points into the push's body. */
} kl_staged_part;

typedef struct {
    kl_generation generation;
    int64_t step;
    uint32_t stride, slot_count;
    const kl_part *held; /* The server's parts, which have the buffers as they were before the step. */
    kl_attempt attempt;
    kl_blob *owner;
    uint64_t body_bytes;
    KL_LIST(kl_staged_part) parts;
} kl_staged;

/* Start with it zeroed. */
typedef struct {
    KL_LIST(kl_staged *) staged;
    uint64_t bytes;
    KL_LIST(kl_staged *) choice; /* The attempts that were last chosen, in slot order. */
    /* The last step's bodies are reused, since fresh memory costs page faults. */
    KL_LIST(kl_blob *) spares;
} kl_staging;

typedef struct {
    const kl_pieces *body;
    size_t next;
    kl_reader piece;
} kl_body_reader;

/* Returns the next `size` bytes of the body, or NULL if `size` is 0. They must lie in one piece, or else
 * `piece` fails. */
void *kl_body_take(kl_body_reader *in, size_t size);

/* Returns memory for a body, which the caller owns, or NULL if there is none. */
kl_blob *kl_staging_allocate(kl_staging *stage, uint64_t size_bytes);
/* Drops the attempts that the lease says will never be committed. */
void kl_staging_prune(kl_staging *stage, kl_generation generation, const kl_lease *lease);
/* Whether another attempt is staged for any of the lease's slots. */
bool kl_staging_overlaps(const kl_staging *stage, kl_generation generation, const kl_lease *lease);
/* Stages a push. It keeps a reference to the body's single owner, and never writes to the body. No section
 * may be split between two pieces, and `parts` must outlive the attempt. A repeated push changes nothing.
 * Returns false if the push does not match the partitions held, or if out of memory. */
bool kl_staging_add(kl_staging *stage, const kl_spec *spec, const kl_part *parts, const kl_message *push,
                    const kl_pieces *body);

/* Chooses the attempts to sum. Returns false unless all are staged, and are nodes of the tree that cover the
 * step exactly. In async mode there must be just one. */
bool kl_staging_choose(kl_staging *stage, const kl_spec *spec, kl_generation generation, int64_t step,
                       const kl_attempts *attempts);
/* Scratch memory for summing. Summing one partition at a time keeps it in the cache until it is applied.
 * Start with it zeroed. */
typedef struct {
    KL_LIST(float) dense[KL_SUM_LEVELS];
    kl_rows rows[KL_SUM_LEVELS + 1];
} kl_sum_room;

/* Sums the chosen attempts for one partition. *sum is valid until the stage or the room next changes. Returns
 * false if out of memory. Several threads may call it at once, each with its own room. */
bool kl_staging_sum(const kl_staging *stage, const kl_spec *spec, uint32_t partition, kl_sum_room *room,
                    kl_partition_update *sum);
void kl_sum_room_free(kl_sum_room *room);

/* Drops the chosen attempts, once they have been applied as `step`. In exact mode it drops all the others
 * too. */
void kl_staging_committed(kl_staging *stage, const kl_spec *spec, int64_t step);
void kl_staging_clear(kl_staging *stage);
void kl_staging_free(kl_staging *stage);

#endif
