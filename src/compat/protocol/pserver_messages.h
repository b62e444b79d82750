/* pserver_messages.h: what a client asks of a standalone pserver. Each request gets one answer, at once, and
 * any request may be repeated. */
#ifndef KL_COMPAT_PROTOCOL_PSERVER_MESSAGES_H
#define KL_COMPAT_PROTOCOL_PSERVER_MESSAGES_H

#include "compat/protocol/array_header.h"
#include "net/io.h"

typedef enum {
    KL_SHARD_STATUS,
    KL_SHARD_INIT, /* all of the server's parameters, by name; the body has their values. The first counts */
    KL_SHARD_PUSH, /* the body has the gradients */
    KL_SHARD_GET,  /* the answer's body has the values */
} kl_shard_verb;

typedef struct {
    uint32_t verb;
    uint32_t index;            /* of the server that is meant */
    uint64_t client, sequence; /* a repeat has the same sequence number */
    uint64_t lineage;          /* from this server's last answer that had one */
    kl_span entries;
} kl_shard_request;

/* KL_EAGAIN: not yet. KL_EUNAVAILABLE: not here, or not now. KL_ECONFLICT: this server has another index. */
typedef struct {
    uint32_t code;
    const char *text;
    uint64_t lineage; /* 0 until the server is initialised */
    kl_span elements; /* for a GET, a byte for each entry */
} kl_shard_answer;

/* What is read borrows from the head. A request's entries are well formed, and add up to its body. */
bool kl_shard_request_read(const kl_frame *frame, kl_shard_request *request);
bool kl_shard_answer_read(const kl_frame *frame, kl_shard_answer *answer);
void kl_shard_request_send(kl_io *io, kl_conn *conn, kl_shard_request request, const kl_pieces *body);
void kl_shard_answer_send(kl_io *io, kl_conn *conn, kl_shard_answer answer, const kl_pieces *body);

#endif
