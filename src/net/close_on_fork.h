/* close_on_fork.h: closes our sockets in a forked child, so that they die with the process that opened them.
 * Otherwise a data loader's child would keep a dead worker looking alive. Any thread may call. */
#ifndef KL_NET_CLOSE_ON_FORK_H
#define KL_NET_CLOSE_ON_FORK_H

void kl_forking_guard(int fd);
void kl_forking_release(int fd); /* Call this before closing a guarded descriptor. */

#endif
