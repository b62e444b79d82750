/* loop.h: drives one state machine (io.h) with real sockets, time and storage. Only one thread at a time may
 * call, except for kl_loop_wake and kl_loop_set_access. No frame passes in either direction until the peer
 * has proved that it knows the job's secret (handshake.h). */
#ifndef KL_NET_LOOP_H
#define KL_NET_LOOP_H

#include "net/io.h"
#include "net/job_secret.h"

typedef struct kl_loop kl_loop;

/* Sets whether $KILTER_TRANSPORT is "tcp". Any value but that and "auto" is an error. */
kl_code kl_transport_from_environment(bool *only_tcp, kl_error *err);

/* The caller owns *out, which is NULL on failure. From now on SIGPIPE does not kill the process. Peers on
 * this host are reached without TCP, unless $KILTER_TRANSPORT is "tcp" at either end. */
kl_code kl_loop_open(const kl_log *log, kl_loop **out, kl_error *err);
/* Closes the connections and waits for the I/O tasks. No event follows, but the loop's kl_io stays readable.
 */
void kl_loop_stop(kl_loop *loop);
/* Stops the loop and frees it. Call it before freeing the machine, which I/O tasks may use. Accepts NULL. */
void kl_loop_close(kl_loop *loop);
kl_io *kl_loop_io(kl_loop *loop);
/* Sets the storage that I/O tasks get, which is NULL by default. Call it before the first task starts. The
 * storage must outlive the loop. */
void kl_loop_set_storage(kl_loop *loop, kl_storage *storage);
/* Removes the loop's thread pool. Call it before a machine is given the loop's kl_io. */
void kl_loop_work_alone(kl_loop *loop);

/* Sets the secret and the choice of TLS for new connections. Until the first call, every connection fails. */
void kl_loop_set_access(kl_loop *loop, const kl_access *access);

/* Listens on `listen`, which defaults to loopback and to any free port. `address` gets what peers should
 * connect to: `advertise`, or if that is NULL the listening address, with a wildcard replaced. Fails if
 * `advertise` is on this machine and nothing listens there. It also raises the process's limit of
 * descriptors. */
kl_code kl_loop_listen(kl_loop *loop, const char *listen, const char *advertise, char *address,
                       size_t capacity, kl_error *err);

/* Gives the machine the events that are ready. If there are none, it waits for at most one tick. */
void kl_loop_turn(kl_loop *loop, kl_machine *machine);
/* Ends the wait of kl_loop_turn early. */
void kl_loop_wake(kl_loop *loop);

#endif
