/* etcd_gateway.h: calls to the JSON gateway of an etcd cluster, through whichever member answers. It logs in
 * with the credentials of store/etcd_credentials.h, and again when its token has expired. Errors name the
 * member. One thread at a time may call. */
#ifndef KL_STORE_ETCD_GATEWAY_H
#define KL_STORE_ETCD_GATEWAY_H

#include <jansson.h>

#include "base/bytes.h"

typedef struct kl_gateway kl_gateway;

/* `endpoints` is `length` bytes of "HOST[:PORT],...", with TLS if `secure`. Waits fail at once while
 * cancel_fd is readable. The caller owns *out, which is NULL on failure. */
kl_code kl_gateway_open(const char *endpoints, size_t length, bool secure, int cancel_fd, kl_gateway **out,
                        kl_error *err);
void kl_gateway_close(kl_gateway *gateway); /* accepts NULL */

/* Posts to /v3/PATH. Takes `request`, which is NULL if there was no memory to make it. The caller owns
 * *reply, which is NULL on failure. A lease that has ended is KL_ENOTFOUND. */
kl_code kl_gateway_call(kl_gateway *gateway, const char *path, json_t *request, json_t **reply,
                        kl_error *err);
/* Works like kl_gateway_call, and discards the reply. */
kl_code kl_gateway_send(kl_gateway *gateway, const char *path, json_t *request, kl_error *err);
/* Returns whether the last call first went to a member that did not answer, and that may have carried it
 * out. */
bool kl_gateway_repeated(const kl_gateway *gateway);
/* Returns whether the last login gave a token, which etcd does only while its authentication is on. */
bool kl_gateway_has_token(const kl_gateway *gateway);

/* Waits for the next message of a stream, which it first opens unless the same request is streaming already.
 * Takes `request`; the caller owns *message. Returns KL_EAGAIN at the deadline. Any other failure closes the
 * stream. */
kl_code kl_gateway_listen(kl_gateway *gateway, const char *path, json_t *request, uint64_t deadline_ms,
                          json_t **message, kl_error *err);
void kl_gateway_hang_up(kl_gateway *gateway);

/* In the gateway's JSON, bytes are base64, 64-bit numbers are strings, and what is empty or 0 is left out.
 * The writers return NULL if out of memory. kl_gateway_read_bytes appends to `out`. */
json_t *kl_gateway_bytes(const void *bytes, size_t n);
json_t *kl_gateway_number(uint64_t number);
bool kl_gateway_read_bytes(const json_t *object, const char *field, kl_buf *out);
uint64_t kl_gateway_read_number(const json_t *object, const char *field);

#endif
