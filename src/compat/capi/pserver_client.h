/* pserver_client.h: a trainer's client of the standalone pservers. One thread at a time.
 *
 * Calls wait, however long, for etcd and for servers that are absent or restarting, and log what they wait
 * for. */
#ifndef KL_COMPAT_CAPI_PSERVER_CLIENT_H
#define KL_COMPAT_CAPI_PSERVER_CLIENT_H

#include "compat/protocol/array_header.h"

typedef struct kl_shards kl_shards;

typedef struct {
    kl_array_header entry;
    void *data;
} kl_array;

/* `addresses` is a comma list, in the order of the servers' indices. `selected` says whether this trainer
 * initialises them. The caller owns *out. */
kl_code kl_shards_open(const char *addresses, bool selected, const kl_log *log, kl_shards **out,
                       kl_error *err);
/* Finds the servers through etcd, and waits until their number is known. The caller owns *out. */
kl_code kl_shards_find(const char *endpoints, const kl_log *log, kl_shards **out, kl_error *err);
void kl_shards_close(kl_shards *shards); /* accepts NULL */

/* Sets whether this trainer must initialise the servers. With etcd, one trainer is chosen if any server is
 * empty, and the others wait for it. */
kl_code kl_shards_elect(kl_shards *shards, bool *selected, kl_error *err);
/* Keeps a copy of an initial value for kl_shards_finish. It replaces any earlier one of that name. */
kl_code kl_shards_offer(kl_shards *shards, const kl_array *parameter, kl_error *err);
/* Gives each server that is still empty all its parameters at once. */
kl_code kl_shards_finish(kl_shards *shards, kl_error *err);

/* Sends nothing if a gradient is not finite. */
kl_code kl_shards_push(kl_shards *shards, const kl_array *gradients, size_t count, kl_error *err);
/* Fills in the data and the element type of each parameter. Waits until the servers are initialised. */
kl_code kl_shards_get(kl_shards *shards, kl_array *parameters, size_t count, kl_error *err);

#endif
