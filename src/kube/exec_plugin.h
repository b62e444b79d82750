/* exec_plugin.h: runs a kubeconfig's exec plugin, the program from which cloud providers' credentials come.
 */
#ifndef KL_KUBE_EXEC_PLUGIN_H
#define KL_KUBE_EXEC_PLUGIN_H

#include "kube/kubeconfig.h"

/* `config` is that of kubeconfig.h. The plugin has a minute, or five if it may talk to the user at a
 * terminal. The caller owns *status, which is NULL on failure: that of the ExecCredential, with a token or a
 * certificate. */
kl_code kl_kube_plugin_run(const json_t *config, int cancel_fd, json_t **status, kl_error *err);

#endif
