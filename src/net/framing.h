/* framing.h: cuts a stream of bytes into frames. It does no I/O.
 *
 * A frame is "KL", the version (u8), a flag (u8) that the body is a note of shm_transport.h, the size of the
 * head (u32), the size of the body (u64), the head, and the body. */
#ifndef KL_NET_FRAMING_H
#define KL_NET_FRAMING_H

#include "net/io.h"

enum { KL_FRAME_PREFIX_BYTES = 16, KL_PROTOCOL_VERSION = 1 };

void kl_frame_prefix(uint8_t prefix[KL_FRAME_PREFIX_BYTES], size_t head_bytes, uint64_t body_bytes,
                     bool lent);

/* Start with it zeroed. */
typedef struct {
    /* The prefix and the head so far. It grows as bytes arrive, and not by the size that a peer claims. */
    kl_buf bytes;
    kl_frame frame;
    kl_span note;
    bool in_body;
    uint64_t body_left;
    kl_pieces into; /* Where the body goes. Piece `next` shrinks from its front as it is filled. */
    size_t next;
} kl_deframer;

typedef enum {
    KL_DEFRAME_MORE,  /* The input is used up. */
    KL_DEFRAME_PLACE, /* `frame` has a body. Fill `into`, or leave it empty to skip the body. */
    KL_DEFRAME_WHOLE, /* `frame` is complete, and is valid until the next call. */
    KL_DEFRAME_LENT,  /* The head of `frame` is complete, and `note` says where its body is. */
    KL_DEFRAME_BAD,   /* The bytes are not a frame of this version, or it is too large. */
} kl_deframed;

/* Consumes `input` up to the next event, and returns that. */
kl_deframed kl_deframe(kl_deframer *deframer, kl_span *input);
/* If the next bytes of the stream belong to a body, returns their destination, so that they can be read there
 * with no copy. They must still be passed to kl_deframe. */
kl_piece kl_deframer_target(const kl_deframer *deframer);
void kl_deframer_free(kl_deframer *deframer);

#endif
