/* credentials.h: the credentials that a client shares with its clones, and their refreshing. Any thread may
 * call. */
#ifndef KL_KUBE_CREDENTIALS_H
#define KL_KUBE_CREDENTIALS_H

#include "base/http.h"
#include "base/util.h"
#include "kube/kubeconfig.h"

typedef struct kl_kube_credentials kl_kube_credentials;

/* The caller owns *out, which is NULL on failure, and whatever kl_kube_credentials_share returns. */
kl_code kl_kube_credentials_open(const kl_kube_options *options, kl_kube_credentials **out, kl_error *err);
kl_kube_credentials *kl_kube_credentials_share(kl_kube_credentials *self);
void kl_kube_credentials_close(kl_kube_credentials *self); /* accepts NULL */

const char *kl_kube_credentials_server(const kl_kube_credentials *self); /* The URL does not end in '/'. */
const char *kl_kube_credentials_namespace(const kl_kube_credentials *self);

/* A link is an HTTP client that was set up with one generation of the credentials. A zeroed one is closed. */
typedef struct {
    kl_http *http;
    uint64_t generation;
} kl_kube_link;

/* Prepares one request: opens the link if it is closed or its credentials are old, and adds the headers that
 * identify the caller. */
kl_code kl_kube_credentials_present(kl_kube_credentials *self, int cancel_fd, kl_kube_link *link,
                                    kl_strings *headers, kl_error *err);
/* Notes that the server refused the link's credentials, so that the next request gets new ones. Closes the
 * link. */
void kl_kube_credentials_refused(kl_kube_credentials *self, kl_kube_link *link);

#endif
