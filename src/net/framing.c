#include "net/framing.h"

#include <stdlib.h>
#include <string.h>

#define MAX_BODY_BYTES ((uint64_t)1 << 40)

static const uint8_t magic[3] = {'K', 'L', KL_PROTOCOL_VERSION};

void kl_frame_prefix(uint8_t prefix[KL_FRAME_PREFIX_BYTES], size_t head_bytes, uint64_t body_bytes,
                     bool lent) {
    uint32_t head = (uint32_t)head_bytes;
    memcpy(prefix, magic, sizeof magic);
    prefix[sizeof magic] = lent;
    memcpy(prefix + 4, &head, 4);
    memcpy(prefix + 8, &body_bytes, 8);
}

static void advance(kl_span *input, size_t n) {
    input->data += n;
    input->size -= n;
}

/* Moves input to `bytes` until that has the wanted size, and returns whether it has. */
static bool collect(kl_deframer *deframer, kl_span *input, size_t wanted) {
    if (deframer->bytes.size < wanted && input->size) {
        size_t n = KL_MIN(wanted - deframer->bytes.size, input->size);
        kl_write_bytes(&deframer->bytes, input->data, n);
        advance(input, n);
    }
    return deframer->bytes.size >= wanted;
}

static kl_deframed take_head(kl_deframer *deframer, kl_span *input) {
    if (!collect(deframer, input, KL_FRAME_PREFIX_BYTES))
        return deframer->bytes.failed ? KL_DEFRAME_BAD : KL_DEFRAME_MORE;
    kl_reader prefix = {.at = deframer->bytes.data + sizeof magic,
                        .left = KL_FRAME_PREFIX_BYTES - sizeof magic};
    uint8_t lent = kl_read_u8(&prefix);
    size_t head_bytes = kl_read_u32(&prefix);
    uint64_t body_bytes = kl_read_u64(&prefix);
    if (memcmp(deframer->bytes.data, magic, sizeof magic) != 0 || head_bytes > KL_MAX_HEAD_BYTES ||
        lent > 1 || body_bytes > (lent ? KL_MAX_HEAD_BYTES : MAX_BODY_BYTES))
        return KL_DEFRAME_BAD;
    if (!collect(deframer, input, KL_FRAME_PREFIX_BYTES + head_bytes + (lent ? body_bytes : 0)))
        return deframer->bytes.failed ? KL_DEFRAME_BAD : KL_DEFRAME_MORE;
    deframer->frame =
        (kl_frame){{deframer->bytes.data + KL_FRAME_PREFIX_BYTES, head_bytes}, body_bytes, NULL};
    deframer->bytes.size = 0;
    deframer->into.count = deframer->next = 0;
    if (lent) {
        deframer->note = (kl_span){deframer->frame.head.data + head_bytes, body_bytes};
        return KL_DEFRAME_LENT;
    }
    deframer->body_left = body_bytes;
    deframer->in_body = body_bytes != 0;
    return body_bytes ? KL_DEFRAME_PLACE : KL_DEFRAME_WHOLE;
}

kl_deframed kl_deframe(kl_deframer *deframer, kl_span *input) {
    if (!deframer->in_body) return take_head(deframer, input);
    while (deframer->body_left && input->size) {
        size_t n = (size_t)KL_MIN(deframer->body_left, input->size);
        if (deframer->next < deframer->into.count) {
            kl_piece *piece = &deframer->into.at[deframer->next];
            n = KL_MIN(n, piece->size);
            if (piece->data != input->data) memcpy(piece->data, input->data, n);
            piece->data = (char *)piece->data + n;
            piece->size -= n;
            deframer->next += !piece->size;
        }
        deframer->body_left -= n;
        advance(input, n);
    }
    deframer->in_body = deframer->body_left != 0;
    return deframer->in_body ? KL_DEFRAME_MORE : KL_DEFRAME_WHOLE;
}

kl_piece kl_deframer_target(const kl_deframer *deframer) {
    bool placed = deframer->in_body && deframer->next < deframer->into.count;
    return placed ? deframer->into.at[deframer->next] : (kl_piece){0};
}

void kl_deframer_free(kl_deframer *deframer) {
    kl_buf_free(&deframer->bytes);
    free(deframer->into.at);
}
