/* parameters.h: the parameters of a standalone pserver, with their optimizer state. One thread at a time may
 * call. */
#ifndef KL_COMPAT_PSERVER_PARAMETERS_H
#define KL_COMPAT_PSERVER_PARAMETERS_H

#include "base/blob.h"
#include "base/util.h"
#include "compat/protocol/array_header.h"
#include "compat/protocol/optimizer.h"

enum { KL_MAX_SENDERS = 1 << 16 }; /* Beyond this many, the client silent for longest is forgotten. */

typedef struct {
    kl_array_header entry; /* Its name and config lie in the set's `entries`. */
    kl_paddle_optimizer optimizer;
    uint64_t updates;
    /* This has the weights, then the optimizer's state. It is copied on write if it is shared. */
    kl_blob *values;
} kl_parameter;

/* This is the last push that was applied for a client, by which a repeated push is recognised. */
typedef struct {
    uint64_t id, sequence, version;
} kl_sender;

/* Zeroed is empty. */
typedef struct {
    uint64_t lineage; /* This random id is drawn at initialisation, and kept through checkpoints. */
    uint64_t version; /* This counts the pushes applied. */
    kl_blob *entries;
    KL_LIST(kl_parameter) parameters; /* These are in the order of `entries`, which is sorted by name. */
    KL_LIST(kl_sender) senders;       /* These are sorted by id. */
} kl_parameter_set;

/* Makes an empty set hold these encoded entries, with every value 0. Free it after a failure too. */
kl_code kl_parameters_define(kl_parameter_set *set, kl_span entries, kl_error *err);
/* Makes *out a copy that shares the values until they change. Free it after a failure too. */
kl_code kl_parameters_snapshot(const kl_parameter_set *set, kl_parameter_set *out, kl_error *err);
void kl_parameters_free(kl_parameter_set *set);

/* Borrows the parameter of that name. Fails unless it has the entry's size. */
kl_code kl_parameters_find(const kl_parameter_set *set, const kl_array_header *entry, kl_parameter **out,
                           kl_error *err);

/* Returns the bytes that a gradient takes in a push, with padding so that the next is aligned. */
static inline size_t kl_gradient_room(const kl_array_header *entry) {
    return ((size_t)entry->size_bytes + 7) / 8 * 8;
}
/* Applies all the gradients, or none after a failure. Does nothing if this push has been applied already. */
kl_code kl_parameters_push(kl_parameter_set *set, uint64_t sender, uint64_t sequence, kl_span entries,
                           const uint8_t *gradients, kl_error *err);

#endif
