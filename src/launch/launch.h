/* launch.h: waits until a job's members are there, runs this one's command, and runs it again whenever its
 * arguments or environment no longer fit the members. */
#ifndef KL_LAUNCH_LAUNCH_H
#define KL_LAUNCH_LAUNCH_H

#include "launch/init.h"
#include "launch/membership.h"
#include "launch/termination_log.h"

/* The flags of `kilter launch`. The field of one that was not given is 0, unless its comment names another
 * value. */
typedef struct {
    uint64_t timeout_ms; /* The limit on each wait, or 0 for none. */
    uint64_t grace_ms;   /* KL_DEFAULT_GRACE if it was not given. */
    uint32_t max_failed; /* KL_NO_LIMIT if it was not given, which leaves it to the recipe. */
    bool no_restart, no_probe;
    const char *state_folder;
    const kl_log *log;

    /* These apply only to a command of the user's. */
    const char *broadcast, *prepare;
    uint32_t broadcast_port;
} kl_launch_options;

/* The programs to run. A zeroed plan is empty. */
typedef struct {
    /* The command comes first, and then any helpers. A helper that is killed is replaced, and one that fails
     * ends all the programs. */
    kl_command_line programs[KL_MAX_CHILDREN];
    KL_LIST(kl_address) awaited; /* Each of these must listen before the start. */
    uint64_t peers_digest;       /* A digest of whatever else calls for a restart when it changes. */
    /* The command says why it fails, on its last line. The launcher then adds no report to an ordinary exit,
     * so that Kubernetes can show that line in the pod's status. */
    bool explains_failure;
} kl_launch_plan;

typedef struct kl_launch_recipe kl_launch_recipe;

struct kl_launch_recipe {
    /* Opens the finder of the members. It leaves *out NULL if the command has no peers. */
    kl_code (*find)(kl_launch_recipe *, int cancel_fd, kl_finder **out, kl_error *);
    /* Makes the plan, and changes nothing but its arguments. It gives the members their ports if a file is to
     * be broadcast. */
    kl_code (*compose)(kl_launch_recipe *, kl_membership *, kl_launch_plan *out, kl_error *);
    /* It is called just before each start. */
    kl_code (*prepare)(kl_launch_recipe *, const kl_membership *, kl_error *);
    void (*close)(kl_launch_recipe *);
};

/* Takes over this process's signals and children. A failure of the launcher's own is returned: KL_EINVAL for
 * a wrong call, and KL_EFAILED if too many pods have failed. Otherwise *ending says how the command ended. */
kl_code kl_launch(kl_launch_recipe *recipe, const kl_launch_options *options, kl_termination_log *termination,
                  kl_error *err);

#endif
