/* staging.h: attempts that have been pushed and not yet committed, and their sum along the slot tree. */
#ifndef KL_PSERVER_STAGING_H
#define KL_PSERVER_STAGING_H

#include "params/partition.h"
#include "proto/message.h"

enum { KL_SUM_LEVELS = 11 }; /* enough for KL_MAX_SLOTS */

typedef struct {
    uint32_t partition;
    kl_partition_update change; /* a view of the body */
} kl_staged_part;

typedef struct {
    kl_generation generation;
    int64_t step;
    uint32_t stride;
    const kl_part *held; /* The server's parts, which have the buffers as they were before the step. */
    kl_attempt attempt;
    kl_blob *owner;
    uint64_t body_bytes;
    KL_LIST(kl_staged_part) parts;
} kl_staged;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_staged *) staged;
    uint64_t bytes;
    KL_LIST(kl_staged *) choice; /* in slot order */
    KL_LIST(kl_blob *) spares;   /* the last step's bodies: fresh memory costs page faults */
} kl_staging;

typedef struct {
    const kl_pieces *body;
    size_t next;
    kl_reader piece;
} kl_body_reader;

/* Borrows the next bytes, which must lie in one piece; else `piece` fails. NULL for none. */
void *kl_body_take(kl_body_reader *in, size_t size);

/* Memory for a body; NULL if there is none. */
kl_blob *kl_staging_allocate(kl_staging *stage, uint64_t size_bytes);
/* Drops the attempts that a lease of this generation lists as dead. */
void kl_staging_prune(kl_staging *stage, kl_generation generation, const kl_lease *lease);
bool kl_staging_overlaps(const kl_staging *stage, kl_generation generation, const kl_lease *lease);
/* Keeps a reference to the pieces' one owner, and never writes to them. No section may be split between two.
 * `parts` must outlive the attempt. A repeat changes nothing. False if the push does not fit the parts held,
 * or there is no memory. */
bool kl_staging_add(kl_staging *stage, const kl_spec *spec, const kl_part *parts, const kl_message *push,
                    const kl_pieces *body);

/* Chooses the attempts of a step. False unless all are staged, and
 * they are nodes of the tree that cover it, or in async mode one slot. */
bool kl_staging_choose(kl_staging *stage, const kl_spec *spec, kl_generation generation, int64_t step,
                       const kl_attempts *attempts);
/* Room to sum one partition in, which so stays in the cache until it is applied. Zeroed is empty. */
typedef struct {
    KL_LIST(float) dense[KL_SUM_LEVELS];
    kl_rows rows[KL_SUM_LEVELS + 1];
} kl_sum_room;

/* Borrows the choice's sum for a partition, until the stage or the room next changes. False if out of memory.
 * Threads may call it at once, each with its own room. */
bool kl_staging_sum(const kl_staging *stage, const kl_spec *spec, uint32_t partition, kl_sum_room *room,
                    kl_partition_update *sum);
void kl_sum_room_free(kl_sum_room *room);

/* Once the choice has been applied as that step: drops it, and in exact mode its rivals. */
void kl_staging_committed(kl_staging *stage, const kl_spec *spec, int64_t step);
void kl_staging_clear(kl_staging *stage);
void kl_staging_free(kl_staging *stage);

#endif
