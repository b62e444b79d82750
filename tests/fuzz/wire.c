/* wire.c: the targets for what a peer sends: the handshake, frames, and the messages in their heads. */
#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "compat/protocol/pserver_messages.h"
#include "compat/protocol/queue_messages.h"
#include "fuzz.h"
#include "job/partition_map.h"
#include "net/address.h"
#include "net/framing.h"
#include "net/handshake.h"
#include "proto/message.h"
#include "storage/aws_protocol.h"

enum { LARGEST_PLACED_BYTES = 4096 };

static void fuzz_handshake(kl_text bytes, uint8_t choice) {
    kl_access access = {.job_id = choice & 1, .key = {1}, .has_secret = true, .tls = choice / 8 % 3};
    kl_handshake shake;
    kl_buf out = {0};
    kl_span input = fuzz_span_of(bytes);
    kl_handshake_begin(&shake, &access, choice & 2, choice & 4, &out);
    int outcome = kl_handshake_take(&shake, &input, &out);
    assert(outcome && (outcome != EAGAIN || bytes.size < KL_GREETING_BYTES + KL_KEY_BYTES));
    assert(out.size <= KL_GREETING_BYTES + KL_KEY_BYTES);
    kl_buf_free(&out);
}

/* What is read must be written as something that reads, and is written, the same again. */
static void read_message(kl_span head) {
    kl_message message;
    kl_buf first = {0}, second = {0};
    if (!kl_message_read(head, &message)) return;
    kl_message_write(&first, &message);
    bool readable = kl_message_read(kl_span_of(&first), &message);
    assert(readable);
    kl_message_write(&second, &message);
    assert(first.size == second.size && !memcmp(first.data, second.data, first.size));
    kl_buf_free(&first);
    kl_buf_free(&second);
}

static void read_head(const kl_frame *frame) {
    read_message(frame->head);
    kl_queue_request_read(frame->head, &(kl_queue_request){0});
    kl_queue_reply_read(frame->head, &(kl_queue_reply){0});
    kl_paddle_request_read(frame, &(kl_paddle_request){0});
    kl_paddle_answer_read(frame, &(kl_paddle_answer){0});
}

/* A hash of all that comes out. Each half of a body is an allocation of its own, so that no overrun is
 * missed.
 */
static uint64_t deframe(kl_span stream, size_t step_bytes) {
    kl_deframer deframer = {0};
    kl_piece halves[2] = {0};
    uint64_t hash = 0;
    kl_span input = {stream.data, 0};
    for (kl_deframed event; (event = kl_deframe(&deframer, &input)) != KL_DEFRAME_BAD;) {
        const kl_frame *frame = &deframer.frame;
        if (event == KL_DEFRAME_MORE) {
            input.size = KL_MIN(step_bytes, stream.size - (size_t)(input.data - stream.data));
            if (!input.size) break;
        }
        for (size_t i = 0; event == KL_DEFRAME_PLACE && frame->body_bytes < LARGEST_PLACED_BYTES && i < 2;
             i++) {
            halves[i].size = (frame->body_bytes + i) / 2;
            halves[i].data = malloc(halves[i].size + !halves[i].size);
            if (halves[i].size && !kl_list_push(&deframer.into, halves[i])) abort();
        }
        if (event != KL_DEFRAME_WHOLE) continue;
        read_head(frame);
        hash = kl_hash(frame->head.data, frame->head.size, hash + frame->body_bytes);
        for (size_t i = 0; i < 2; i++) {
            hash = kl_hash(halves[i].data, halves[i].size, hash);
            free(halves[i].data);
            halves[i] = (kl_piece){0};
        }
    }
    free(halves[0].data);
    free(halves[1].data);
    kl_deframer_free(&deframer);
    return hash;
}

static void fuzz_frame(kl_text bytes, uint8_t choice) {
    uint64_t at_once = deframe(fuzz_span_of(bytes), SIZE_MAX),
             in_steps = deframe(fuzz_span_of(bytes), 1 + choice);
    assert(at_once == in_steps);
}

static void read_chain(kl_span chain) {
    kl_commit commit = {0};
    kl_reader rest;
    kl_commit_read(chain, &commit);
    kl_commit_read(kl_chain_last(chain), &commit);
    kl_chain_after(chain, 0, &rest);
    kl_commit_free(&commit);
}

static void read_text(kl_text bytes, bool is_spec) {
    char *text = strndup(bytes.at, bytes.size);
    kl_spec *spec;
    kl_error err;
    if (!is_spec)
        kl_address_parse(text, &(kl_address){0}, &err);
    else if (!kl_spec_parse(text, &spec, &err))
        kl_spec_free(spec);
    free(text);
}

/* A head, or one of the things that messages carry. */
static void fuzz_message(kl_text bytes, uint8_t choice) {
    static kl_map map;
    switch (choice % 5) {
    case 0: read_head(&(kl_frame){fuzz_span_of(bytes), choice / 5, NULL}); break;
    case 1: read_chain(fuzz_span_of(bytes)); break;
    case 2: kl_map_read(fuzz_span_of(bytes), fuzz_catalog()->spec, &map); break;
    default: read_text(bytes, choice % 5 == 3);
    }
}

static void fuzz_s3_reply(kl_text bytes, uint8_t choice) {
    char *text = malloc(choice + 1U);
    for (kl_span xml = fuzz_span_of(bytes), item; text && kl_xml_next(&xml, "Contents", &item);) {
        kl_xml_text(item, "Key", text, choice + 1U);
        assert(strlen(text) <= choice);
    }
    free(text);
}

const fuzz_target fuzz_wire_targets[] = {{"handshake", fuzz_handshake},
                                         {"frame", fuzz_frame},
                                         {"message", fuzz_message},
                                         {"s3_reply", fuzz_s3_reply},
                                         {0}};
