/* k8s_document.h: a whole store as one JSON document, and one observer's idea of when its leases end. No I/O.
 *
 *   {"format": 1, "revision": N, "leases": {ID: {"ttl_ms", "renewed": REVISION}},
 *    "keys": {KEY: {"revision", "lease": ID, "value"}}}
 *
 * In keys and values, '%' and the bytes above 127 are written as %XX. Functions that give false or NULL have
 * run out of memory. */
#ifndef KL_STORE_K8S_DOCUMENT_H
#define KL_STORE_K8S_DOCUMENT_H

#include <jansson.h>

#include "store/types.h"

/* Parses `text`, where NULL or "" is an empty store whose revisions start above `origin`. The caller owns
 * *document, which is NULL on failure. */
kl_code kl_k8s_document_parse(const char *text, kl_revision origin, json_t **document, kl_error *err);

kl_revision kl_k8s_document_revision(const json_t *document, const char *key);
/* Appends the key's value, if it has one. */
void kl_k8s_document_value(const json_t *document, const char *key, kl_buf *value);
bool kl_k8s_document_put(json_t *document, const char *key, const char *value, uint64_t lease);

bool kl_k8s_document_has_lease(const json_t *document, uint64_t lease);
bool kl_k8s_document_grant(json_t *document, uint64_t lease, uint32_t ttl_ms);
bool kl_k8s_document_renew(json_t *document, uint64_t lease);
void kl_k8s_document_revoke(json_t *document, uint64_t lease);

/* Records in `renewals_seen`, which starts as an empty object, when this client first saw each lease's newest
 * renewal. Returns the lease that will expire first and sets *end_ms to that time; with no lease, they are 0
 * and UINT64_MAX. */
uint64_t kl_k8s_document_observe(const json_t *document, json_t *renewals_seen, uint64_t now_ms,
                                 uint64_t *end_ms);

#endif
