/* secret.h: the secret in Paddle's mode, which has no job folder.
 *
 * The first server writes a random text to the key "secret" in etcd. That is the secret unless
 * $KILTER_SECRET_FILE names another; either way it gives the job its id. */
#ifndef KL_COMPAT_ETCD_SECRET_H
#define KL_COMPAT_ETCD_SECRET_H

#include "compat/etcd/endpoints.h"
#include "net/loop.h"

typedef struct kl_shared_secret kl_shared_secret;

/* For a client, before each connection to an address from etcd. KL_EAGAIN until a server has written it. */
kl_code kl_shared_secret_look_up(kl_store *store, kl_access *out, kl_error *err);

/* For a server. `endpoints` as in kl_store_open_endpoints. The loop must outlive the keyring. The caller owns
 * *out. */
kl_code kl_shared_secret_open(const char *endpoints, kl_loop *loop, kl_shared_secret **out, kl_error *err);
void kl_shared_secret_close(kl_shared_secret *shared_secret); /* accepts NULL */
/* Gives the loop its access; after KL_EUNAVAILABLE, try again. From then on a thread gives the secret back to
 * an etcd that has lost it, or takes up the one that another server was quicker to write. */
kl_code kl_shared_secret_settle(kl_shared_secret *shared_secret, kl_error *err);

#endif
