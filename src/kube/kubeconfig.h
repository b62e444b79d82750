/* kubeconfig.h: where the API server is and who calls it, from kubeconfig files or the pod's service account.
 */
#ifndef KL_KUBE_KUBECONFIG_H
#define KL_KUBE_KUBECONFIG_H

#include <jansson.h>

#include "base/bytes.h"

/* Zeroed gives the defaults. */
typedef struct {
    const char *kubeconfig; /* a file; else $KUBECONFIG's files, the pod's own account, or ~/.kube/config */
    const char *context;    /* else the kubeconfig's current one */
    uint32_t patience_ms;   /* else 10 s */
} kl_kube_options;

/* The caller owns *config, which is NULL on failure: {"cluster", "user", "namespace"}. The first two have a
 * kubeconfig's fields, checked, without those that are empty, and with absolute paths. */
kl_code kl_kube_config_load(const kl_kube_options *options, json_t **config, kl_error *err);

#endif
