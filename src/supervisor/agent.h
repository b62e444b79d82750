/* agent.h: the process that acts for a supervisor on another host. It starts, signals and reports on
 * processes as the messages on its standard input say, and decides nothing. It takes over SIGCHLD and
 * SIGPIPE, and reaps every child.
 */
#ifndef KL_SUPERVISOR_AGENT_H
#define KL_SUPERVISOR_AGENT_H

#include "base/error.h"

/* Returns, with its processes killed, once the supervisor hangs up or falls silent. */
kl_code kl_agent_serve(kl_error *err);

#endif
