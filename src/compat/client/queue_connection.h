/* queue_connection.h: a trainer's connection to whichever master has the task queue. A thread of its own
 * finds that master, sends it heartbeats however long the trainer computes, and repeats the open request. */
#ifndef KL_COMPAT_CLIENT_QUEUE_CONNECTION_H
#define KL_COMPAT_CLIENT_QUEUE_CONNECTION_H

#include "compat/protocol/queue_messages.h"
#include "kilter/queue.h"

typedef struct kl_queue_connection kl_queue_connection;

kl_code kl_queue_connection_open(const kl_queue_options *options, kl_queue_connection **out, kl_error *err);
void kl_queue_connection_close(kl_queue_connection *self); /* accepts NULL */

/* Replaces the open request, and fills in its sender. The patterns are sent only where the master needs them.
 * Returns false if out of memory. */
bool kl_queue_connection_post(kl_queue_connection *self, const kl_queue_request *request);
/* Waits for the reply, and swaps it into `head`. Returns false if there is none by the deadline. */
bool kl_queue_connection_await(kl_queue_connection *self, uint64_t deadline_ms, kl_buf *head);

#endif
