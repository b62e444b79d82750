/* protobuf.h: reading the fields of a message in the wire format of protocol buffers. */
#ifndef KL_BASE_PROTOBUF_H
#define KL_BASE_PROTOBUF_H

#include "base/codec.h"

enum { KL_PB_VARINT = 0, KL_PB_FIXED_64 = 1, KL_PB_DELIMITED = 2, KL_PB_FIXED_32 = 5 };

typedef struct {
    uint64_t number, type;
    kl_span bytes; /* The bytes of the value, whatever its type. */
} kl_pb_field;

static inline uint64_t kl_pb_read_varint(kl_reader *reader) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint8_t byte = kl_read_u8(reader);
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return value;
    }
    reader->failed = true;
    return 0;
}

/* Returns false at the end of the message, or once the reader has failed. */
static inline bool kl_pb_next_field(kl_reader *reader, kl_pb_field *out) {
    if (!reader->left || reader->failed) return false;
    uint64_t tag = kl_pb_read_varint(reader), size = 0;
    *out = (kl_pb_field){.number = tag >> 3, .type = tag & 7};
    if (out->type == KL_PB_VARINT) {
        kl_reader ahead = *reader;
        kl_pb_read_varint(&ahead);
        size = reader->left - ahead.left;
        reader->failed = ahead.failed;
    } else if (out->type == KL_PB_DELIMITED) {
        size = kl_pb_read_varint(reader);
    } else {
        size = out->type == KL_PB_FIXED_64 ? 8 : 4;
        if (out->type != KL_PB_FIXED_64 && out->type != KL_PB_FIXED_32) reader->failed = true;
    }
    out->bytes = (kl_span){kl_read_bytes(reader, size), size};
    if (!out->number) reader->failed = true;
    return !reader->failed;
}

#endif
