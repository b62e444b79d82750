/* handshake.h: how the two ends of a connection prove that they know the job's secret, with no I/O.
 *
 * The caller greets, the listener greets, the caller proves, the listener proves. A greeting has the job's
 * id, the choice of TLS and a fresh random number. A proof is an HMAC of both greetings, so it is of no use
 * on another connection, in the other direction, or if a greeting was changed on its way. */
#ifndef KL_NET_HANDSHAKE_H
#define KL_NET_HANDSHAKE_H

#include "net/job_secret.h"

enum { KL_GREETING_BYTES = 48 };

typedef struct {
    kl_access access;
    bool calling;
    uint8_t greetings[2][KL_GREETING_BYTES]; /* The listener's comes first, and then the caller's. */
    uint8_t proof[KL_KEY_BYTES];             /* The peer sent this. */
    size_t taken_bytes;

    /* These are set once the handshake has succeeded. */
    bool encrypted;
    uint8_t tls_key[KL_KEY_BYTES];
} kl_handshake;

/* Both functions append to `out` what must be sent, even after a failure. They return EAGAIN to ask for more
 * input, and 0 once the peer has proved itself. Any other result closes the connection: EPROTO means another
 * protocol, ESTALE another job, EKEYREJECTED another secret, and EPROTONOSUPPORT that one end demands TLS and
 * the other forbids it. */
int kl_handshake_begin(kl_handshake *shake, const kl_access *access, bool calling, bool on_loopback,
                       kl_buf *out);
/* Leaves in `input` what follows the handshake. */
int kl_handshake_take(kl_handshake *shake, kl_span *input, kl_buf *out);

#endif
