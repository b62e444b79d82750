/* framing.h: frames in a stream of bytes, with no I/O.
 *
 * A frame is "KL", the version (u8), whether the body is a note of net/shm_transport.h (u8), the size of the
 * head (u32) and of the body (u64), the head, the body.
 */
#ifndef KL_NET_FRAMING_H
#define KL_NET_FRAMING_H

#include "net/io.h"

enum { KL_FRAME_PREFIX_BYTES = 16, KL_PROTOCOL_VERSION = 1 };

void kl_frame_prefix(uint8_t prefix[KL_FRAME_PREFIX_BYTES], size_t head_bytes, uint64_t body_bytes,
                     bool lent);

/* Zeroed is ready. */
typedef struct {
    kl_buf bytes; /* the prefix and the head, so far: memory is taken only as they come */
    kl_frame frame;
    kl_span note;
    bool in_body;
    uint64_t body_left;
    kl_pieces into; /* where the body goes; what is filled is cut off the front of piece `next` */
    size_t next;
} kl_deframer;

typedef enum {
    KL_DEFRAME_MORE,  /* the input is used up */
    KL_DEFRAME_PLACE, /* `frame` has a body: fill `into`, or leave it empty to skip the body */
    KL_DEFRAME_WHOLE, /* `frame` is whole, until the next call */
    KL_DEFRAME_LENT,  /* so is its head, and `note` tells where its body is */
    KL_DEFRAME_BAD,   /* not a frame of this version, or too large */
} kl_deframed;

/* Takes from `input` until something happens. */
kl_deframed kl_deframe(kl_deframer *deframer, kl_span *input);
/* Where the next bytes of the stream belong, if in a body, so that they can be read there with no copy. Give
 * them to kl_deframe all the same. */
kl_piece kl_deframer_target(const kl_deframer *deframer);
void kl_deframer_free(kl_deframer *deframer);

#endif
