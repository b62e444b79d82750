/* parameters.h: all that a standalone pserver holds. One thread at a time. */
#ifndef KL_COMPAT_PSERVER_PARAMETERS_H
#define KL_COMPAT_PSERVER_PARAMETERS_H

#include "base/blob.h"
#include "base/util.h"
#include "compat/protocol/array_header.h"
#include "compat/protocol/optimizer.h"

enum { KL_MAX_SENDERS = 1 << 16 }; /* beyond these, the one silent for longest is forgotten */

typedef struct {
    kl_array_header entry; /* its name and config lie in the shard's `entries` */
    kl_paddle_optimizer optimizer;
    uint64_t updates;
    kl_blob *values; /* the weights, then the optimizer's state. Never changed while another holds them */
} kl_parameter;

/* The last push that was applied for a client. */
typedef struct {
    uint64_t id, sequence, version;
} kl_sender;

/* Zeroed is empty. */
typedef struct {
    uint64_t lineage; /* drawn when it is initialised, and kept through checkpoints */
    uint64_t version; /* the number of pushes applied */
    kl_blob *entries;
    KL_LIST(kl_parameter) parameters; /* in the order of `entries`, which is that of their names */
    KL_LIST(kl_sender) senders;       /* by id */
} kl_shard;

/* Makes an empty shard hold these encoded entries, with every value 0. Free it after a failure too. */
kl_code kl_shard_define(kl_shard *shard, kl_span entries, kl_error *err);
/* Fills an empty shard with a copy that shares the values until they change. Free it after a failure too. */
kl_code kl_shard_snapshot(const kl_shard *shard, kl_shard *out, kl_error *err);
void kl_shard_free(kl_shard *shard);

/* The parameter of that name, which must have the entry's size. */
kl_code kl_shard_find(const kl_shard *shard, const kl_array_header *entry, kl_parameter **out, kl_error *err);

/* The room that a gradient takes in a push, so that the next is aligned. */
static inline size_t kl_gradient_room(const kl_array_header *entry) {
    return ((size_t)entry->size_bytes + 7) / 8 * 8;
}
/* Applies all the gradients, or none after a failure. Does nothing if the sender has come that far already.
 */
kl_code kl_shard_push(kl_shard *shard, uint64_t sender, uint64_t sequence, kl_span entries,
                      const uint8_t *gradients, kl_error *err);

#endif
