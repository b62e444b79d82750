/* requests.h: serves pulls, lookups and pushes from workers, and fetches from other servers.
 *
 * Every request names a generation and a version. It waits until that version has been applied, and is
 * refused as stale if the server has moved on. A peer that breaks the protocol is disconnected. */
#ifndef KL_PSERVER_REQUESTS_H
#define KL_PSERVER_REQUESTS_H

#include "pserver/state.h"

/* These are kl_machine's `place` and `receive`, for a connection that a peer opened. */
void kl_requests_place(kl_pserver *s, kl_conn *conn, const kl_frame *frame, kl_pieces *into);
void kl_requests_receive(kl_pserver *s, kl_conn *conn, const kl_frame *frame);
/* Answers the requests that need wait no longer. Call it whenever the version or the generation changes. */
void kl_requests_serve_waiting(kl_pserver *s);
/* Frees a session, which is its connection's tag. It does not close the connection. */
void kl_requests_end_session(kl_pserver *s, struct kl_session *session);

#endif
