/* loop.h: drives one state machine with real sockets, time and disk. One thread at a time, but for
 * kl_loop_wake and kl_loop_set_access. The machine hears nothing from a peer, and its frames do not leave,
 * until that peer has proved that it knows the secret (net/handshake.h). */
#ifndef KL_NET_LOOP_H
#define KL_NET_LOOP_H

#include "net/access.h"
#include "net/io.h"

typedef struct kl_loop kl_loop;

/* Whether $KILTER_TRANSPORT is "tcp". */
kl_code kl_transport_from_environment(bool *only_tcp, kl_error *err);

/* The caller owns *out. If SIGPIPE would kill the process, it no longer does. Peers on this host are reached
 * without TCP, unless $KILTER_TRANSPORT is "tcp" for either end. */
kl_code kl_loop_open(const kl_log *log, kl_loop **out, kl_error *err);
/* Closes the connections and waits for I/O tasks. No event follows, but the port can still be read. */
void kl_loop_stop(kl_loop *loop);
/* Stops it first, so close the loop before the machine is freed. Accepts NULL. */
void kl_loop_close(kl_loop *loop);
kl_io *kl_loop_io(kl_loop *loop);
/* I/O tasks get this storage, or NULL without it. Set it before the first starts. It must outlive the loop.
 */
void kl_loop_set_storage(kl_loop *loop, kl_storage *storage);
/* Takes away the port's hands, one for each core, before a machine has seen them. */
void kl_loop_work_alone(kl_loop *loop);

/* For the connections that are made from now on. Until the first call, all fail. */
void kl_loop_set_access(kl_loop *loop, const kl_access *access);

/* Listens on `listen` (NULL: loopback; no port: any free one), and gives the address that peers should use:
 * `advertise` if not NULL, else the one listened on, with a wildcard replaced. Fails if `advertise` is on
 * this machine, and nothing listens there. Raises the process's limit of descriptors. */
kl_code kl_loop_listen(kl_loop *loop, const char *listen, const char *advertise, char *address,
                       size_t capacity, kl_error *err);

/* Gives the machine the events that are ready; if there are none, waits for some, at most one tick. */
void kl_loop_turn(kl_loop *loop, kl_machine *machine);
/* Cuts that wait short. */
void kl_loop_wake(kl_loop *loop);

#endif
