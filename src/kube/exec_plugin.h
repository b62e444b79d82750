/* exec_plugin.h: runs a kubeconfig's exec plugin, the program from which cloud providers' credentials come.
 */
#ifndef KL_KUBE_EXEC_PLUGIN_H
#define KL_KUBE_EXEC_PLUGIN_H

#include "kube/kubeconfig.h"

/* `config` comes from kl_kube_config_load. The plugin gets one minute, or five if it may talk to the user at
 * a terminal. *status is the ExecCredential's status, with a token or a certificate. The caller owns it, and
 * it is NULL on failure. */
kl_code kl_kube_plugin_run(const json_t *config, int cancel_fd, json_t **status, kl_error *err);

#endif
