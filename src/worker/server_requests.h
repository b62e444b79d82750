/* server_requests.h: one request to each server of a generation, and the wait for their replies. It is part
 * of the worker's state machine. */
#ifndef KL_WORKER_SERVER_REQUESTS_H
#define KL_WORKER_SERVER_REQUESTS_H

#include "proto/master_link.h"

typedef struct {
    kl_conn *conn;
    bool waiting, retried;
    uint64_t asked_us;
    /* The caller fills the next three, between kl_server_requests_begin and kl_server_requests_ask. */
    kl_buf sections;
    kl_pieces body;
    kl_pieces into; /* The reply's body is read into these. */
    kl_buf head;
} kl_server_request;

/* Start with it zeroed, and set `link`. It has no servers until it is given a map. */
typedef struct {
    const kl_link *link;
    kl_generation generation;
    kl_map map;
    kl_servers near; /* These servers are on the worker's host. */
    kl_server_request calls[KL_MAX_SERVERS];
    kl_message_type asked;
    uint32_t waiting;
    bool failed;
    /* The server that caused the failure, or KL_NOBODY if the request was only stale or found the server
     * full. */
    uint64_t blamed;
} kl_server_requests;

void kl_server_requests_free(kl_server_requests *exchange);
/* Fails the requests that are still open, and closes their connections. */
void kl_server_requests_cancel(kl_server_requests *exchange, uint64_t blamed);
/* Cancels any open requests, and switches to the new map. Returns false unless it is a map of that spec. */
bool kl_server_requests_set_map(kl_server_requests *exchange, const kl_spec *spec, kl_generation generation,
                                kl_span map);

/* Empties the requests, so that the caller can fill them. */
void kl_server_requests_begin(kl_server_requests *exchange);
/* Returns the request that goes to the server from which this partition should be read. */
kl_server_request *kl_server_requests_reader(kl_server_requests *exchange, uint32_t partition);
/* Sends the request to every server, with that server's sections and body. A lookup goes only to those for
 * which it has keys. It is over once `waiting` is 0. Returns false if out of memory. */
bool kl_server_requests_ask(kl_server_requests *exchange, kl_message request);

/* The worker passes these events on. A server's connection has its request as its tag. */
void kl_server_requests_receive(kl_server_requests *exchange, kl_server_request *call, const kl_frame *frame);
void kl_server_requests_closed(kl_server_requests *exchange, kl_server_request *call);
void kl_server_requests_tick(kl_server_requests *exchange);
/* Closes the connection of a server that broke the protocol, and fails the requests in its name. */
void kl_server_requests_blame(kl_server_requests *exchange, kl_server_request *call);

#endif
