/* tls_psk.h: TLS 1.3 with a pre-shared key and no certificates. It works on buffers and does no I/O. Only one
 * thread at a time may use a session. */
#ifndef KL_NET_TLS_PSK_H
#define KL_NET_TLS_PSK_H

#include "net/job_secret.h"

enum { KL_TLS_RECORD_BYTES = 16 << 10 };

typedef struct kl_tls kl_tls;

/* Returns NULL if OpenSSL fails. At the `calling` end, the first kl_tls_read begins the handshake, and needs
 * no input. */
kl_tls *kl_tls_new(const uint8_t key[KL_KEY_BYTES], bool calling);
void kl_tls_free(kl_tls *tls);           /* accepts NULL */
bool kl_tls_is_ready(const kl_tls *tls); /* Whether the handshake is done. */

/* Both functions append what must be sent to `out`, and return false if the connection is broken. A read
 * consumes `input` until it has decrypted something. *size is the room at `plain` before the call, and the
 * number of bytes put there after it, which is 0 once the input is used up. */
bool kl_tls_read(kl_tls *tls, kl_span *input, void *plain, size_t *size, kl_buf *out);
bool kl_tls_write(kl_tls *tls, kl_span plain, kl_buf *out);

#endif
