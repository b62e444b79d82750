/* framework_env.h: the variables from which each framework learns its cluster. Every member's port must be
 * set already. */
#ifndef KL_LAUNCH_FRAMEWORK_ENV_H
#define KL_LAUNCH_FRAMEWORK_ENV_H

#include "launch/framework_options.h"
#include "launch/launch.h"

/* Returns whether the framework's variables name every member, and not only the chief. */
bool kl_framework_env_lists_members(int framework);
void kl_framework_env_apply(const kl_framework_options *options, const kl_membership *members,
                            kl_launch_plan *plan);

#endif
