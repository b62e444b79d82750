/* broadcast_connection.h: the connection that carries a broadcast file. Both ends prove the job's secret, and
 * off loopback it is encrypted, as for a job's own processes. Each request gets one reply. */
#ifndef KL_LAUNCH_BROADCAST_CONNECTION_H
#define KL_LAUNCH_BROADCAST_CONNECTION_H

#include "net/address.h"
#include "net/job_secret.h"

typedef struct kl_broadcast_connection kl_broadcast_connection;

/* Appends the reply to a request. It is called on the connection's own thread. */
typedef void kl_broadcast_answer(void *context, kl_reader request, kl_buf *reply);

/* Listens at `address` if `answer` is given, and otherwise calls that address. The caller owns *out, which is
 * NULL on failure. */
kl_code kl_broadcast_connection_open(const kl_address *address, const kl_access *access,
                                     kl_broadcast_answer *answer, void *context, const kl_log *log,
                                     kl_broadcast_connection **out, kl_error *err);
/* It accepts NULL. */
void kl_broadcast_connection_close(kl_broadcast_connection *connection);

/* The reply is borrowed until the next call. Returns KL_EAGAIN if none comes in time, or if cancel_fd is
 * readable. */
kl_code kl_broadcast_connection_ask(kl_broadcast_connection *connection, kl_span request, uint32_t timeout_ms,
                                    int cancel_fd, kl_reader *reply, kl_error *err);

#endif
