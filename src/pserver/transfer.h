/* transfer.h: copies partitions from one server to another while training goes on.
 *
 * The new holder fetches snapshots in rounds, each of which brings what changed during the one before. The
 * master then pauses the job and orders a last round, which ends at a known commit. The copies are kept apart
 * from the partitions being served until the next FENCE.
 *
 * A partition has only one snapshot. So the master gives it at most one new holder in a generation, and takes
 * no checkpoint meanwhile. */
#ifndef KL_PSERVER_TRANSFER_H
#define KL_PSERVER_TRANSFER_H

#include "pserver/state.h"

/* Answers a FETCH, by appending about one batch of blocks. Returns false if the request is invalid, or if out
 * of memory. */
bool kl_transfer_send(kl_pserver *s, kl_span wants, kl_buf *blocks);

/* Carries out a COPY, which begins either a transfer or its last round. The master gets COPIED once that is
 * done, or has failed. */
void kl_transfer_order(kl_pserver *s, const kl_message *order);
/* Ends the incoming transfer, if there is one. With `adopt`, the partitions of a complete one become the
 * server's own. */
void kl_transfer_end(kl_pserver *s, bool adopt);

/* Whether the incoming transfer opened this connection. If so, its events go to the next two functions. */
bool kl_transfer_owns(const kl_pserver *s, const kl_conn *conn);
void kl_transfer_receive(kl_pserver *s, const kl_conn *conn, const kl_frame *frame);
void kl_transfer_closed(kl_pserver *s, const kl_conn *conn);
/* Fails the transfer if a server that it waits for has been silent for too long. */
void kl_transfer_tick(kl_pserver *s);

#endif
