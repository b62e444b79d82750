/* launch.h: waits until a job's members are there, runs this one's command, and runs it again whenever what
 * it was told has ceased to be true. */
#ifndef KL_LAUNCH_LAUNCH_H
#define KL_LAUNCH_LAUNCH_H

#include "launch/init.h"
#include "launch/membership.h"
#include "launch/termination_log.h"

/* The flags of `kilter launch`. What was not given is 0, unless it says otherwise. */
typedef struct {
    uint64_t timeout_ms; /* of each wait; 0: none */
    uint64_t grace_ms;   /* or KL_DEFAULT_GRACE */
    uint32_t max_failed; /* or KL_NO_LIMIT, for the recipe's own */
    bool no_restart, no_probe;
    const char *state_folder;
    const kl_log *log;

    /* Only for a command of the user's. */
    const char *broadcast, *prepare;
    uint32_t broadcast_port;
} kl_launch_options;

/* What to run. Zeroed is empty. */
typedef struct {
    /* The command, and then any helpers. One of those that is killed is replaced, and one that fails ends
     * all. */
    kl_command_line programs[KL_MAX_CHILDREN];
    KL_LIST(kl_address) awaited; /* must listen before the start */
    uint64_t peers_digest;       /* of whatever else, if it changes, calls for a new start */
    /* The command says why it fails, on its last line. The launcher then adds no report to an ordinary exit,
     * so that Kubernetes can show that line in the pod's status. */
    bool explains_failure;
} kl_launch_plan;

typedef struct kl_launch_recipe kl_launch_recipe;

struct kl_launch_recipe {
    /* Leaves *out NULL if the command has no peers. */
    kl_code (*find)(kl_launch_recipe *, int cancel_fd, kl_finder **out, kl_error *);
    /* Has no effect but on its arguments. It gives ports to the members, if there is to be a hand-off. */
    kl_code (*compose)(kl_launch_recipe *, kl_membership *, kl_launch_plan *out, kl_error *);
    /* Just before each start. */
    kl_code (*prepare)(kl_launch_recipe *, const kl_membership *, kl_error *);
    void (*close)(kl_launch_recipe *);
};

/* Takes over this process's signals and children. A failure of the launcher's own is returned: KL_EINVAL for
 * a wrong call, and KL_EFAILED if too many pods have failed. Otherwise *ending says how the command ended. */
kl_code kl_launch(kl_launch_recipe *recipe, const kl_launch_options *options, kl_termination_log *termination,
                  kl_error *err);

#endif
