/* credentials.h: the credentials that a client shares with its clones, kept fresh. From any thread. */
#ifndef KL_KUBE_CREDENTIALS_H
#define KL_KUBE_CREDENTIALS_H

#include "base/util.h"
#include "kube/kubeconfig.h"
#include "net/http.h"

typedef struct kl_kube_credentials kl_kube_credentials;

/* The caller owns *out, which is NULL on failure, and whatever kl_kube_credentials_share returns. */
kl_code kl_kube_credentials_open(const kl_kube_options *options, kl_kube_credentials **out, kl_error *err);
kl_kube_credentials *kl_kube_credentials_share(kl_kube_credentials *identity);
void kl_kube_credentials_close(kl_kube_credentials *identity); /* accepts NULL */

const char *
kl_kube_credentials_server(const kl_kube_credentials *identity); /* a URL that does not end in '/' */
const char *kl_kube_credentials_namespace(const kl_kube_credentials *identity);

/* A connection with the credentials that it was made with. Zeroed is none. */
typedef struct {
    kl_http *http;
    uint64_t edition;
} kl_kube_link;

/* For one request: makes the link anew if it is none or outdated, and adds the headers that say who calls. */
kl_code kl_kube_credentials_present(kl_kube_credentials *identity, int cancel_fd, kl_kube_link *link,
                                    kl_strings *headers, kl_error *err);
/* The server has refused what was presented on the link, which is closed. */
void kl_kube_credentials_refused(kl_kube_credentials *identity, kl_kube_link *link);

#endif
