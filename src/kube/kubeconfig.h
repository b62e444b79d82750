/* kubeconfig.h: where the API server is and who calls it, from kubeconfig files or the pod's service account.
 */
#ifndef KL_KUBE_KUBECONFIG_H
#define KL_KUBE_KUBECONFIG_H

#include "kube/api_client.h"

/* The caller owns *config, which is NULL on failure: {"cluster", "user", "namespace"}. The first two have a
 * kubeconfig's fields, checked, without those that are empty, and with absolute paths. */
kl_code kl_kube_config_load(const kl_kube_options *options, json_t **config, kl_error *err);

#endif
