/* pserver_client.h: a trainer's client of the standalone pservers. One thread at a time.
 *
 * Calls wait, however long, for etcd and for servers that are absent or restarting, and log what they wait
 * for. */
#ifndef KL_COMPAT_CAPI_PSERVER_CLIENT_H
#define KL_COMPAT_CAPI_PSERVER_CLIENT_H

#include "compat/protocol/array_header.h"

typedef struct kl_pservers kl_pservers;

typedef struct {
    kl_array_header entry;
    void *data;
} kl_array;

typedef struct {
    const char *endpoints; /* The servers are found through this etcd. If it is NULL, the next two apply. */
    const char *addresses; /* This is a comma list, in the order of the servers' indices. */
    bool selected;         /* This trainer initialises the servers. */
    kl_log log;
} kl_pservers_options;

/* With etcd, this waits until the number of servers is known. The caller owns *out, which is NULL on failure.
 */
kl_code kl_pservers_open(const kl_pservers_options *options, kl_pservers **out, kl_error *err);
void kl_pservers_close(kl_pservers *pservers); /* accepts NULL */

/* Sets whether this trainer must initialise the servers. With etcd, one trainer is chosen if any server is
 * empty, and the others wait for it. */
kl_code kl_pservers_elect(kl_pservers *pservers, bool *selected, kl_error *err);
/* Keeps a copy of an initial value for kl_pservers_finish. It replaces any earlier one of that name. */
kl_code kl_pservers_offer(kl_pservers *pservers, const kl_array *parameter, kl_error *err);
/* Gives each server that is still empty all its parameters at once. */
kl_code kl_pservers_finish(kl_pservers *pservers, kl_error *err);

/* Sends nothing if a gradient is not finite. */
kl_code kl_pservers_push(kl_pservers *pservers, const kl_array *gradients, size_t count, kl_error *err);
/* Fills in the data and the element type of each parameter. Waits until the servers are initialised. */
kl_code kl_pservers_get(kl_pservers *pservers, kl_array *parameters, size_t count, kl_error *err);

#endif
