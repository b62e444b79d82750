/* pserver_messages.h: what a client asks of a standalone pserver. Each request gets one answer, at once, and
 * any request may be repeated. */
#ifndef KL_COMPAT_PROTOCOL_PSERVER_MESSAGES_H
#define KL_COMPAT_PROTOCOL_PSERVER_MESSAGES_H

#include "compat/protocol/array_header.h"
#include "net/io.h"

typedef enum {
    KL_PADDLE_STATUS,
    /* This lists all the server's parameters, sorted by name, and the body has their values. Only the first
     * one counts. */
    KL_PADDLE_INIT,
    KL_PADDLE_PUSH, /* The body has the gradients. */
    KL_PADDLE_GET,  /* The answer's body has the values. */
} kl_paddle_verb;

typedef struct {
    uint32_t verb;
    uint32_t index;            /* This is the index of the server that is meant. */
    uint64_t client, sequence; /* A repeated request has the same sequence number. */
    uint64_t lineage;          /* This is the last nonzero lineage that the server answered with. */
    kl_span entries;
} kl_paddle_request;

/* The code KL_EAGAIN means that the server is not ready yet, KL_EUNAVAILABLE that it does not hold its index
 * at present, and KL_ECONFLICT that it has another index. */
typedef struct {
    uint32_t code;
    const char *text;
    uint64_t lineage; /* This random id names one initialisation of the server. It is 0 before that. */
    kl_span elements; /* For a GET, this has each entry's element type as a byte. */
} kl_paddle_answer;

/* These return false for a malformed message. What they read borrows from the frame. A request's entries are
 * checked to be well formed, and to add up to the size of its body. */
bool kl_paddle_request_read(const kl_frame *frame, kl_paddle_request *request);
bool kl_paddle_answer_read(const kl_frame *frame, kl_paddle_answer *answer);
void kl_paddle_request_send(kl_io *io, kl_conn *conn, kl_paddle_request request, const kl_pieces *body);
void kl_paddle_answer_send(kl_io *io, kl_conn *conn, kl_paddle_answer answer, const kl_pieces *body);

#endif
