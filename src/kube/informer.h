/* informer.h: a local copy of a collection, which a background thread keeps up to date by listing and
 * watching. It never gives up, so it outlasts a restarted server, an expired resourceVersion, and permissions
 * that come late. The copy may lag behind the caller's own writes, and may skip states. One thread at a time
 * may call. */
#ifndef KL_KUBE_INFORMER_H
#define KL_KUBE_INFORMER_H

#include "kube/api_client.h"

typedef struct kl_informer kl_informer;

/* Copies the target, in which a name selects that one object. It needs the permissions list and watch. `kube`
 * must outlive the informer, and stays free for calls. The caller owns *out, which is NULL on failure. */
kl_code kl_informer_open(kl_kube *kube, const kl_kube_target *target, kl_informer **out, kl_error *err);
void kl_informer_close(kl_informer *informer); /* Accepts NULL, and does not wait for the server. */

/* Returns a descriptor that is readable while kl_informer_read has new objects or a new failure to report. */
int kl_informer_fd(const kl_informer *informer);

/* Never waits. The caller owns the array *items, sorted by namespace and name; the objects in it lack their
 * managedFields, are shared and must not be changed. On failure it is NULL: KL_EAGAIN until the first list
 * has come, and the error of api_client.h for as long as the copy cannot be kept up to date. */
kl_code kl_informer_read(kl_informer *informer, json_t **items, kl_error *err);

#endif
