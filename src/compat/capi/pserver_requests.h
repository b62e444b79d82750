/* pserver_requests.h: a client's requests to the standalone pservers, one to each at a time, repeated until
 * they are answered. A state machine, as in net/io.h. */
#ifndef KL_COMPAT_CAPI_PSERVER_REQUESTS_H
#define KL_COMPAT_CAPI_PSERVER_REQUESTS_H

#include "compat/protocol/pserver_messages.h"
#include "job/partition_map.h"

typedef struct {
    char address[KL_ADDRESS_BYTES]; /* the driver's to change; empty while unknown */
    kl_conn *conn;
    uint64_t lineage; /* after a STATUS, 0 if the server is not initialised */

    /* The request, which the caller fills in. `body` is sent, or for a GET, filled. */
    kl_buf entries;
    kl_pieces body;

    bool open, sent;
    uint64_t sent_us, retry_us;
    kl_error outcome; /* while it is open, the reason, if any is known */
    kl_buf elements;  /* of the answer */
} kl_pserver_call;

typedef struct {
    kl_machine machine;
    kl_io *io;
    uint64_t client, sequence;
    kl_shard_verb verb;
    uint32_t count, open_count;
    kl_pserver_call *at;
    bool addresses_change; /* so a server with another index is no mistake of the user's */
} kl_pserver_calls;

/* `client` is drawn at random. False if out of memory. */
bool kl_pserver_calls_init(kl_pserver_calls *calls, kl_io *io, uint64_t client, uint32_t count);
void kl_pserver_calls_free(kl_pserver_calls *calls); /* accepts a zeroed one */

/* Empties the requests, for the next round. */
void kl_pserver_calls_begin(kl_pserver_calls *calls, kl_shard_verb verb);
void kl_pserver_calls_open(kl_pserver_calls *calls, kl_pserver_call *call);
/* Whether it is about to connect, so that its address should be fresh. */
bool kl_pserver_calls_wants_address(const kl_pserver_calls *calls, const kl_pserver_call *call);
/* Sends it, if it is open and due. */
void kl_pserver_calls_advance(kl_pserver_calls *calls, kl_pserver_call *call);

#endif
