#include "compat/protocol/pserver_messages.h"

enum { REQUEST_MARK = 0x315150f0, ANSWER_MARK = 0x314150f0 }; /* No other protocol starts so. */

static void mark_codec(kl_codec *c, uint32_t wanted) {
    uint32_t mark = wanted;
    kl_codec_u32(c, &mark);
    if (c->in && mark != wanted) c->in->failed = true;
}

static void request_codec(kl_codec *c, kl_paddle_request *request) {
    mark_codec(c, REQUEST_MARK);
    kl_codec_up_to(c, &request->verb, KL_PADDLE_GET);
    kl_codec_u32(c, &request->index);
    kl_codec_u64(c, &request->client);
    kl_codec_u64(c, &request->sequence);
    kl_codec_u64(c, &request->lineage);
    kl_codec_span(c, &request->entries);
}

static void answer_codec(kl_codec *c, kl_paddle_answer *answer) {
    mark_codec(c, ANSWER_MARK);
    kl_codec_up_to(c, &answer->code, KL_EFAILED);
    kl_codec_text(c, &answer->text);
    kl_codec_u64(c, &answer->lineage);
    kl_codec_span(c, &answer->elements);
}

bool kl_paddle_request_read(const kl_frame *frame, kl_paddle_request *request) {
    kl_reader in = kl_reader_of(frame->head);
    request_codec(&(kl_codec){.in = &in}, request);
    if (in.failed || in.left) return false;
    uint64_t size_bytes = 0;
    in = kl_reader_of(request->entries);
    for (kl_array_header entry; kl_array_header_read(&in, &entry);) size_bytes += entry.size_bytes;
    return !in.failed && frame->body_bytes == (request->verb == KL_PADDLE_GET ? 0 : size_bytes);
}

bool kl_paddle_answer_read(const kl_frame *frame, kl_paddle_answer *answer) {
    kl_reader in = kl_reader_of(frame->head);
    answer_codec(&(kl_codec){.in = &in}, answer);
    return !in.failed && !in.left;
}

/* If the head could not be built, a malformed one is sent, so that the peer hangs up and the request is
 * repeated. */
static void send_head(kl_io *io, kl_conn *conn, kl_buf *head, const kl_pieces *body) {
    io->send(io, conn, head->failed ? (kl_span){(const uint8_t *)"", 1} : kl_span_of(head), body);
    kl_buf_free(head);
}

void kl_paddle_request_send(kl_io *io, kl_conn *conn, kl_paddle_request request, const kl_pieces *body) {
    kl_buf head = {0};
    request_codec(&(kl_codec){.out = &head}, &request);
    send_head(io, conn, &head, body);
}

void kl_paddle_answer_send(kl_io *io, kl_conn *conn, kl_paddle_answer answer, const kl_pieces *body) {
    kl_buf head = {0};
    answer_codec(&(kl_codec){.out = &head}, &answer);
    send_head(io, conn, &head, body);
}
