/* secure_etcd.h: turning on authentication in an etcd that serves one job alone, such as a sidecar. */
#ifndef KL_COMPAT_QUEUE_SECURE_ETCD_H
#define KL_COMPAT_QUEUE_SECURE_ETCD_H

#include <signal.h>

#include "base/error.h"

/* Makes root, with the password in $KILTER_ETCD_PASSWORD_FILE, the only user that etcd admits. If etcd was
 * open until now, anybody may have written to it, so all its keys are deleted; an open etcd of any other name
 * is left as it is, with KL_EINVAL. Waits for an etcd that is not
 * up yet, until *stop is set. `endpoints` is as in kl_store_open_endpoints. */
kl_code kl_etcd_enable_auth(const char *endpoints, const volatile sig_atomic_t *stop, const kl_log *log,
                            kl_error *err);

#endif
