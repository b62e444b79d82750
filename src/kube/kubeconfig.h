/* kubeconfig.h: where the API server is and who calls it, from kubeconfig files or the pod's service account.
 */
#ifndef KL_KUBE_KUBECONFIG_H
#define KL_KUBE_KUBECONFIG_H

#include <jansson.h>

#include "base/bytes.h"

/* A zeroed field gives its default. */
typedef struct {
    const char *kubeconfig; /* The default is $KUBECONFIG's files, the pod's account, or ~/.kube/config. */
    const char *context;    /* The default is the kubeconfig's current context. */
    uint32_t patience_ms;   /* This limits each call, with its retries. The default is 10 s. */
} kl_kube_options;

/* Loads {"cluster", "user", "namespace"}. The first two have a kubeconfig's fields, checked, with empty ones
 * removed and paths made absolute. The caller owns *config, which is NULL on failure. */
kl_code kl_kube_config_load(const kl_kube_options *options, json_t **config, kl_error *err);

#endif
