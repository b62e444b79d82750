/* framework_env.h: the flags of `kilter launch -- COMMAND`, and the variables from which each framework
 * learns its cluster. */
#ifndef KL_LAUNCH_FRAMEWORK_ENV_H
#define KL_LAUNCH_FRAMEWORK_ENV_H

#include "launch/launch.h"

#define KL_FRAMEWORK_NAMES "torch|tensorflow|paddle|jax|adaptdl|kilter"

enum { KL_NO_FRAMEWORK = -1, KL_TORCH, KL_TENSORFLOW, KL_PADDLE, KL_JAX, KL_ADAPTDL, KL_KILTER };
enum { KL_DEFAULT_PORT = 29500 };

/* The field of a flag that was not given is 0, unless its comment names another value. */
typedef struct {
    int framework; /* KL_NO_FRAMEWORK if it was not given. */
    /* Each pair is for the workers and for the servers. */
    const char *selectors[2], *lists[2];
    uint32_t counts[2];
    int task_type; /* KL_ANY_TASK_TYPE if it was not given. */
    int64_t rank;  /* -1 if it was not given. */
    uint32_t port;
    bool chief, evaluator;
    const char *folder;
    const kl_strings *command;
} kl_framework_options;

/* Returns whether the framework's variables name every member, and not only the chief. */
bool kl_framework_env_lists_members(int framework);
/* Every member's port must be set already. */
void kl_framework_env_apply(const kl_framework_options *options, const kl_membership *members,
                            kl_launch_plan *plan);

#endif
