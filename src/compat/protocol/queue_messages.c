#include "compat/protocol/queue_messages.h"

enum { REQUEST = 'Q', REPLY = 'q' }; /* No kl_message starts with these bytes. */

static void request_codec(kl_codec *codec, kl_queue_request *request) {
    kl_codec_up_to(codec, &request->question, KL_QUEUE_SAVE);
    kl_codec_u64(codec, &request->trainer);
    kl_codec_u64(codec, &request->group);
    if (request->question == KL_QUEUE_HEARTBEAT) return;
    kl_codec_u64(codec, &request->number);
    kl_codec_u64(codec, &request->process.id);
    kl_codec_u64(codec, &request->process.age_ms);
    kl_codec_u64(codec, &request->process.run);
    kl_codec_u64(codec, &request->ticket);
    kl_codec_up_to(codec, &request->outcome, KL_TASK_UNREADABLE);
    kl_codec_text(codec, &request->cause);
    kl_codec_span(codec, &request->patterns);
    kl_codec_u32(codec, &request->pass);
    kl_codec_u64(codec, &request->saver);
    kl_codec_u32(codec, &request->block_ms);
}

static void reply_codec(kl_codec *codec, kl_queue_reply *reply) {
    kl_codec_u64(codec, &reply->number);
    kl_codec_up_to(codec, &reply->code, KL_EFAILED);
    kl_codec_text(codec, &reply->cause);
    kl_codec_u32(codec, &reply->pass);
    kl_codec_bool(codec, &reply->yes);
    kl_codec_u64(codec, &reply->discarded);
    kl_codec_span(codec, &reply->chunks);
}

void kl_queue_request_write(kl_buf *out, const kl_queue_request *request) {
    kl_queue_request copy = *request;
    kl_write_u8(out, REQUEST);
    request_codec(&(kl_codec){.out = out}, &copy);
}

void kl_queue_reply_write(kl_buf *out, const kl_queue_reply *reply) {
    kl_queue_reply copy = *reply;
    kl_write_u8(out, REPLY);
    reply_codec(&(kl_codec){.out = out}, &copy);
}

bool kl_queue_request_read(kl_span head, kl_queue_request *request) {
    kl_reader in = kl_reader_of(head);
    *request = (kl_queue_request){0};
    if (kl_read_u8(&in) != REQUEST) return false;
    request_codec(&(kl_codec){.in = &in}, request);
    kl_span patterns = request->patterns;
    return !in.failed && !in.left && request->trainer && !(patterns.size && patterns.data[patterns.size - 1]);
}

bool kl_queue_reply_read(kl_span head, kl_queue_reply *reply) {
    kl_reader in = kl_reader_of(head);
    *reply = (kl_queue_reply){0};
    if (kl_read_u8(&in) != REPLY) return false;
    reply_codec(&(kl_codec){.in = &in}, reply);
    return !in.failed && !in.left;
}
