/* ssh.h: the command that starts an agent on a host. */
#ifndef KL_SUPERVISOR_SSH_H
#define KL_SUPERVISOR_SSH_H

#include "placement/hosts.h"

/* Returns whether the host is this machine and this user, and so needs no ssh. It may block on the resolver.
 */
bool kl_ssh_is_needless(const kl_host *host);
/* Builds the command that starts the agent: `program` if the host has it, or else the kilter on its PATH.
 * Returns false if memory runs out. The caller frees *argv either way. */
bool kl_ssh_command(const kl_host *host, bool needless, const char *program, kl_strings *argv);

#endif
