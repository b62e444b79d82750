/* frameworks.h: a user's command, in the environment that its framework expects. */
#ifndef KL_LAUNCH_FRAMEWORKS_H
#define KL_LAUNCH_FRAMEWORKS_H

#include "launch/framework_env.h"
#include "launch/launch.h"

/* Checks the options, and borrows them. The caller closes *out, which is NULL on failure. */
kl_code kl_framework_recipe(const kl_framework_options *framework, const kl_launch_options *options,
                            kl_launch_recipe **out, kl_error *err);

#endif
