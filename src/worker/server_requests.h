/* server_requests.h: one request to each of a generation's servers, and their replies. Part of the worker's
 * machine.
 */
#ifndef KL_WORKER_SERVER_REQUESTS_H
#define KL_WORKER_SERVER_REQUESTS_H

#include "proto/master_link.h"

typedef struct {
    kl_conn *conn;
    bool waiting, retried;
    uint64_t asked_us;
    /* Filled by the caller, between kl_server_requests_begin and kl_server_requests_ask. */
    kl_buf sections;
    kl_pieces body;
    kl_pieces into; /* where the reply's body goes */
    kl_buf head;
} kl_server_request;

/* Zeroed, with `link` set, it has no servers. */
typedef struct {
    const kl_link *link;
    kl_generation generation;
    kl_map map;
    kl_servers near; /* those on this host */
    kl_server_request calls[KL_MAX_SERVERS];
    kl_message_type asked;
    uint32_t waiting;
    bool failed;
    uint64_t blamed; /* for the failure: a server, or KL_NOBODY if the request was only stale or unwelcome */
} kl_server_requests;

void kl_server_requests_free(kl_server_requests *exchange);
/* Fails what is open, and closes the connections that it used. */
void kl_server_requests_cancel(kl_server_requests *exchange, uint64_t blamed);
/* Cancels too. False unless it is a map of that spec. */
bool kl_server_requests_set_map(kl_server_requests *exchange, const kl_spec *spec, kl_generation generation,
                                kl_span map);

void kl_server_requests_begin(kl_server_requests *exchange);
kl_server_request *kl_server_requests_reader(kl_server_requests *exchange,
                                             uint32_t partition); /* to the holder to read it from */
/* Sends the request with each call's sections and body: a lookup only to the servers that it has keys for. It
 * is over once `waiting` is 0. False if out of memory. */
bool kl_server_requests_ask(kl_server_requests *exchange, kl_message request);

/* Events. A call's connection has the call as its tag. */
void kl_server_requests_receive(kl_server_requests *exchange, kl_server_request *call, const kl_frame *frame);
void kl_server_requests_closed(kl_server_requests *exchange, kl_server_request *call);
void kl_server_requests_tick(kl_server_requests *exchange);
void kl_server_requests_blame(kl_server_requests *exchange,
                              kl_server_request *call); /* it broke the protocol: its connection is closed */

#endif
