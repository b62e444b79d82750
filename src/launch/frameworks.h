/* frameworks.h: a user's command, in the environment that its framework expects. */
#ifndef KL_LAUNCH_FRAMEWORKS_H
#define KL_LAUNCH_FRAMEWORKS_H

#include "launch/launch.h"

#define KL_FRAMEWORK_NAMES "torch|tensorflow|paddle|jax|adaptdl|kilter"

enum { KL_NO_FRAMEWORK = -1, KL_TORCH, KL_TENSORFLOW, KL_PADDLE, KL_JAX, KL_ADAPTDL, KL_KILTER };
enum { KL_DEFAULT_PORT = 29500 };

/* The flags of `kilter launch -- COMMAND`. What was not given is 0, unless it says otherwise. */
typedef struct {
    int framework; /* or KL_NO_FRAMEWORK */
    /* For the workers, and for the servers. */
    const char *selectors[2], *lists[2];
    uint32_t counts[2];
    int task_type; /* or KL_ANY_TASK_TYPE */
    int64_t rank;  /* or -1 */
    uint32_t port;
    bool chief, evaluator;
    const char *folder;
    const kl_strings *command;
} kl_framework_options;

/* Checks the options, and borrows them. The caller closes *out, which is NULL on failure. */
kl_code kl_framework_recipe(const kl_framework_options *framework, const kl_launch_options *options,
                            kl_launch_recipe **out, kl_error *err);

#endif
