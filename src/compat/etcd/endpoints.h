/* endpoints.h: an etcd as Paddle's programs name it: "http[s]://HOST:PORT[,...][/NAME]". The scheme "http://"
 * may be left out, and NAME keeps apart the jobs that share one etcd. */
#ifndef KL_COMPAT_ETCD_ENDPOINTS_H
#define KL_COMPAT_ETCD_ENDPOINTS_H

#include "store/store.h"

/* Works like kl_store_open_etcd. The caller owns *out, which is NULL on failure. */
kl_code kl_store_open_endpoints(const char *endpoints, kl_store **out, kl_error *err);
/* Returns a hash of NAME, or 0 if there is none. It identifies the job even after etcd has moved. */
uint64_t kl_endpoints_name_hash(const char *endpoints);

#endif
