/* agent.c: `kilter agent`, which --hosts runs on each host. It is no command for people. */
#include <unistd.h>

#include "cli/common.h"
#include "supervisor/agent.h"

int kl_command_agent(int argc, char **argv) {
    (void)argv;
    kl_error err;
    if (argc || isatty(STDIN_FILENO))
        kl_error_set(&err, KL_EINVAL, 0, "this is what --hosts runs on each host: see kilter train --help");
    else if (!kl_agent_serve(&err))
        return KL_EXIT_DONE;
    return kl_cli_fail(&err);
}
