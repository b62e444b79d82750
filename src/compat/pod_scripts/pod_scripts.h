/* pod_scripts.h: the subcommands of the pod scripts paddle_k8s and tf_k8s, whose settings are variables. */
#ifndef KL_COMPAT_POD_SCRIPTS_POD_SCRIPTS_H
#define KL_COMPAT_POD_SCRIPTS_POD_SCRIPTS_H

#include "base/bytes.h"
#include "launch/launch.h"

/* Appends a line of help for each subcommand. */
void kl_scripts_describe(kl_buf *out);
/* `words` are the subcommand and its arguments. Checks them and the variables, and borrows `options`. Sets
 * *max_failed to the limit in force. The caller closes *out, which is NULL on failure. */
kl_code kl_script_recipe(const kl_strings *words, const kl_launch_options *options, uint32_t *max_failed,
                         kl_launch_recipe **out, kl_error *err);

#endif
