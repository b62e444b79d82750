/* k8s_large_values.h: values that are too long for the store's Lease. Each has a ConfigMap, which never
 * changes. */
#ifndef KL_STORE_K8S_LARGE_VALUES_H
#define KL_STORE_K8S_LARGE_VALUES_H

#include "kube/api_client.h"

enum { KL_K8S_MAX_INLINE_BYTES = 8192 };

/* `owner` is the Lease, as the server gave it. */
kl_code kl_k8s_value_write(kl_kube *kube, const json_t *owner, const char *name, const char *value,
                           kl_error *err);
kl_code kl_k8s_value_read(kl_kube *kube, const char *namespace, const char *name, kl_buf *value,
                          kl_error *err); /* appends */
/* What cannot be removed now goes with its owner. */
void kl_k8s_value_remove(kl_kube *kube, const char *namespace, const char *name);

#endif
