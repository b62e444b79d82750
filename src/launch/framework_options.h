/* framework_options.h: the flags of `kilter launch -- COMMAND`. */
#ifndef KL_LAUNCH_FRAMEWORK_OPTIONS_H
#define KL_LAUNCH_FRAMEWORK_OPTIONS_H

#include <stdint.h>

#include "base/util.h"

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

#endif
