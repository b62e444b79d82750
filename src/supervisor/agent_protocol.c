#include "supervisor/agent_protocol.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TAG "\036kilter"

/* A message starts with the tag, the kind, and numbers of 16 and 8 hexadecimal digits, each number followed
 * by a blank. */
enum {
    KIND_AT = sizeof TAG - 1,
    LAUNCH_AT = KIND_AT + 1,
    NUMBER_AT = LAUNCH_AT + 17,
    TEXT_AT = NUMBER_AT + 9
};

void kl_agent_message_put(kl_buf *outbox, const kl_agent_message *message, char end) {
    kl_buf_printf(outbox, TAG "%c%016" PRIx64 " %08" PRIx32 " ", message->kind, message->launch,
                  message->number);
    uint8_t *text = kl_buf_extend(outbox, message->text.size + 1);
    if (!text) return;
    for (size_t i = 0; i < message->text.size; i++)
        text[i] = message->text.data[i] == (uint8_t)end ? ' ' : message->text.data[i];
    text[message->text.size] = (uint8_t)end;
}

bool kl_agent_message_parse(kl_span bytes, kl_agent_message *out) {
    char head[TEXT_AT + 1] = "";
    if (bytes.size < TEXT_AT || memcmp(bytes.data, TAG, KIND_AT) != 0) return false;
    memcpy(head, bytes.data, TEXT_AT);
    *out = (kl_agent_message){(kl_agent_message_kind)head[KIND_AT],
                              strtoull(head + LAUNCH_AT, NULL, 16),
                              (uint32_t)strtoul(head + NUMBER_AT, NULL, 16),
                              {bytes.data + TEXT_AT, bytes.size - TEXT_AT}};
    return true;
}

bool kl_agent_messages_flush(kl_buf *outbox, int fd) {
    if (outbox->failed || !outbox->size) return !outbox->failed;
    ssize_t sent = write(fd, outbox->data, outbox->size);
    if (sent < 0) return errno == EAGAIN || errno == EINTR;
    outbox->size -= (size_t)sent;
    memmove(outbox->data, outbox->data + sent, outbox->size);
    return true;
}
