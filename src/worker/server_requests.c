#include "worker/server_requests.h"

#include <stdlib.h>

/* The master evicts a frozen server well before this deadline. It is for a server that only this worker
 * cannot reach. */
enum { DEADLINE_TIMEOUTS = 5 };

void kl_server_requests_free(kl_server_requests *exchange) {
    for (size_t s = 0; s < KL_MAX_SERVERS; s++) {
        kl_server_request *call = &exchange->calls[s];
        kl_buf_free(&call->sections);
        kl_buf_free(&call->head);
        free(call->body.at);
        free(call->into.at);
    }
    kl_map_free(&exchange->map);
}

static void hang_up(kl_server_requests *exchange, kl_server_request *call) {
    if (call->conn) exchange->link->io->close(exchange->link->io, call->conn);
    call->conn = NULL;
}

/* Only closing the connection frees a request's memory for reuse, and keeps a late reply from being taken for
 * the answer to the next request. */
void kl_server_requests_cancel(kl_server_requests *exchange, uint64_t blamed) {
    if (!exchange->waiting) return;
    for (uint32_t s = 0; s < exchange->map.server_count; s++) {
        if (exchange->calls[s].waiting) hang_up(exchange, &exchange->calls[s]);
        exchange->calls[s].waiting = false;
    }
    exchange->waiting = 0;
    exchange->failed = true;
    exchange->blamed = blamed;
}

static const kl_holder *server_of(const kl_server_requests *exchange, const kl_server_request *call) {
    return &exchange->map.servers[call - exchange->calls];
}

void kl_server_requests_blame(kl_server_requests *exchange, kl_server_request *call) {
    hang_up(exchange, call);
    kl_server_requests_cancel(exchange, server_of(exchange, call)->id);
}

bool kl_server_requests_set_map(kl_server_requests *exchange, const kl_spec *spec, kl_generation generation,
                                kl_span map) {
    kl_server_requests_cancel(exchange, KL_NOBODY);
    for (uint32_t s = 0; s < exchange->map.server_count; s++) hang_up(exchange, &exchange->calls[s]);
    bool valid = kl_map_read(map, spec, &exchange->map);
    exchange->near = kl_map_on_host(&exchange->map, kl_host_id(exchange->link->hello.host));
    exchange->generation = valid ? generation : 0;
    return valid;
}

void kl_server_requests_begin(kl_server_requests *exchange) {
    exchange->failed = false;
    for (uint32_t s = 0; s < exchange->map.server_count; s++) {
        kl_server_request *call = &exchange->calls[s];
        call->sections.size = call->head.size = call->body.count = call->into.count = 0;
    }
}

kl_server_request *kl_server_requests_reader(kl_server_requests *exchange, uint32_t partition) {
    return &exchange->calls[kl_map_reader(&exchange->map, partition, exchange->near)];
}

static void send_call(kl_server_requests *exchange, kl_server_request *call) {
    kl_io *io = exchange->link->io;
    if (!call->conn) call->conn = kl_link_attach(exchange->link, server_of(exchange, call));
    if (!call->conn) {
        kl_server_requests_cancel(exchange, KL_NOBODY);
        return;
    }
    call->conn->tag = call;
    call->asked_us = io->now_us;
    io->send(io, call->conn, kl_span_of(&call->head), &call->body);
}

bool kl_server_requests_ask(kl_server_requests *exchange, kl_message request) {
    request.generation = exchange->generation;
    request.request.near = exchange->near;
    exchange->asked = request.type;
    for (uint32_t s = 0; s < exchange->map.server_count && !exchange->failed; s++) {
        kl_server_request *call = &exchange->calls[s];
        if (request.type == KL_LOOKUP && !call->sections.size) continue;
        request.request.sections = kl_span_of(&call->sections);
        kl_message_write(&call->head, &request);
        if (call->head.failed || call->sections.failed) return false;
        call->waiting = true;
        call->retried = false;
        exchange->waiting++;
        send_call(exchange, call);
    }
    return true;
}

void kl_server_requests_receive(kl_server_requests *exchange, kl_server_request *call,
                                const kl_frame *frame) {
    kl_message reply;
    if (!call->waiting || !kl_message_read(frame->head, &reply) || reply.type != KL_REPLY ||
        (reply.reply.verdict == KL_SERVED && exchange->asked == KL_LOOKUP && !frame->body_bytes)) {
        kl_server_requests_blame(exchange, call);
        return;
    }
    call->waiting = false;
    if (reply.reply.verdict == KL_SERVED)
        exchange->waiting--;
    else
        kl_server_requests_cancel(exchange, KL_NOBODY);
}

/* Every request is safe to repeat, so a server is blamed only when its connection has closed twice. */
void kl_server_requests_closed(kl_server_requests *exchange, kl_server_request *call) {
    call->conn = NULL;
    if (!call->waiting) return;
    if (exchange->link->io->shortage) { /* The link ends at its next tick. */
        kl_server_requests_cancel(exchange, KL_NOBODY);
        return;
    }
    if (call->retried) {
        kl_server_requests_blame(exchange, call);
        return;
    }
    call->retried = true;
    send_call(exchange, call);
}

void kl_server_requests_tick(kl_server_requests *exchange) {
    const kl_io *io = exchange->link->io;
    for (uint32_t s = 0; exchange->waiting && s < exchange->map.server_count; s++) {
        kl_server_request *call = &exchange->calls[s];
        if (!call->waiting || io->now_us - KL_MAX(call->asked_us, call->conn->moved_us) <
                                  DEADLINE_TIMEOUTS * exchange->link->timeout_us)
            continue;
        kl_logf(&io->log, "the server at %s does not answer", exchange->map.servers[s].address);
        kl_server_requests_blame(exchange, call);
    }
}
