/* pserver_requests.h: a client's requests to the standalone pservers. Each server has at most one open
 * request, which is repeated until it is answered. This is a state machine, as in net/io.h. */
#ifndef KL_COMPAT_CAPI_PSERVER_REQUESTS_H
#define KL_COMPAT_CAPI_PSERVER_REQUESTS_H

#include "compat/protocol/pserver_messages.h"
#include "job/partition_map.h"

typedef struct {
    char address[KL_ADDRESS_BYTES]; /* The driver may change this. It is empty while unknown. */
    kl_conn *conn;
    uint64_t lineage; /* After a STATUS request, 0 means that the server is not initialised. */

    /* The caller fills in the request. `body` is sent or, for a GET, receives the values. */
    kl_buf entries;
    kl_pieces body;

    bool open, sent;
    uint64_t sent_us, retry_us;
    kl_error outcome; /* While the call is open, this is the reason for the delay, if one is known. */
    kl_buf elements;  /* This has the element type of each array in the answer to a GET. */
} kl_pserver_call;

typedef struct {
    kl_machine machine;
    kl_io *io;
    uint64_t client, sequence;
    kl_paddle_verb verb;
    uint32_t count, open_count;
    kl_pserver_call *at;
    /* Addresses come from etcd, so reaching a server with another index calls for a retry, not an error. */
    bool addresses_change;
} kl_pserver_calls;

/* `client` is a random id. Returns false if out of memory. */
bool kl_pserver_calls_init(kl_pserver_calls *calls, kl_io *io, uint64_t client, uint32_t count);
void kl_pserver_calls_free(kl_pserver_calls *calls); /* accepts a zeroed one */

/* Empties the requests, for the next round. */
void kl_pserver_calls_begin(kl_pserver_calls *calls, kl_paddle_verb verb);
void kl_pserver_calls_open(kl_pserver_calls *calls, kl_pserver_call *call);
/* Returns whether the call is about to connect, so that the driver should refresh its address. */
bool kl_pserver_calls_wants_address(const kl_pserver_calls *calls, const kl_pserver_call *call);
/* Sends the call, if it is open and due. */
void kl_pserver_calls_advance(kl_pserver_calls *calls, kl_pserver_call *call);

#endif
