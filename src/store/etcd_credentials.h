/* etcd_credentials.h: the TLS files and the login for etcd, from the KILTER_ETCD_* variables. The files are
 * read each time that they are needed, so they may be replaced while a job runs. No error holds a
 * password. */
#ifndef KL_STORE_ETCD_CREDENTIALS_H
#define KL_STORE_ETCD_CREDENTIALS_H

#include <jansson.h>

#include "base/http.h"

/* Returns KL_EINVAL if the variables contradict each other or `secure`, or name a file that cannot be
 * read. */
kl_code kl_etcd_read_tls(bool secure, kl_http_tls *out, kl_error *err);
/* Builds the request for a token. The caller owns *out, which is NULL if no user is named. */
kl_code kl_etcd_read_login(json_t **out, kl_error *err);
/* Returns whether the last request failed because of a certificate. If so, `err` becomes KL_EINVAL and names
 * the variables to check. */
bool kl_etcd_blame_certificates(const kl_http *http, kl_error *err);

#endif
