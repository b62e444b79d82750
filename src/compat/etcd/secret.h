/* secret.h: the secret in Paddle's mode, which has no job folder.
 *
 * The first server writes a random text to the key "secret" in etcd. That is the secret unless
 * $KILTER_SECRET_FILE names another; either way it gives the job its id. */
#ifndef KL_COMPAT_ETCD_SECRET_H
#define KL_COMPAT_ETCD_SECRET_H

#include "compat/etcd/endpoints.h"
#include "net/loop.h"

typedef struct kl_shared_secret kl_shared_secret;

/* A client calls this before each connection to an address from etcd. Returns KL_EAGAIN until a server has
 * written the secret. */
kl_code kl_shared_secret_look_up(kl_store *store, kl_access *out, kl_error *err);

/* A server calls this. `endpoints` is as in kl_store_open_endpoints, and the loop must outlive *out, which
 * the caller owns. */
kl_code kl_shared_secret_open(const char *endpoints, kl_loop *loop, kl_shared_secret **out, kl_error *err);
void kl_shared_secret_close(kl_shared_secret *shared_secret); /* accepts NULL */
/* Reads the secret, or writes it if there is none, and gives it to the loop. Try again after KL_EUNAVAILABLE.
 * After a success, a thread writes the secret back to an etcd that has lost it, or adopts the one that
 * another server wrote first. */
kl_code kl_shared_secret_settle(kl_shared_secret *shared_secret, kl_error *err);

#endif
