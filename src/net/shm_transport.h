/* shm_transport.h: lends a frame's body to a peer on this host, which reads it in our shared memory with no
 * copy. Only one thread at a time may call.
 *
 * Each end of a connection sends an offer: its shared memory, the offset of a loan table in it, and the write
 * end of a pipe. A frame can then carry a note in place of its body, with an index in that table and a list
 * of pieces. The lender marks that entry, and holds the pieces' owners, so that they are neither changed nor
 * freed. It lets go when the borrower clears the entry or closes the pipe, which also happens if the borrower
 * dies.
 *
 * Neither side ever waits for the other. A loan outlasts both its connection and its lender, so what a server
 * has staged stays intact whatever becomes of the worker. */
#ifndef KL_NET_SHM_TRANSPORT_H
#define KL_NET_SHM_TRANSPORT_H

#include "net/io.h"

enum { KL_OFFER_BYTES = 8 };

typedef struct kl_lender_end kl_lender_end;
typedef KL_LIST(kl_lender_end *) kl_lenders;

/* Sends the offer. It is empty, and *out is NULL, if not `willing` or if no memory can be shared. The list
 * owns *out. Returns false if the socket did not take the offer. */
bool kl_shm_transport_offer(kl_lenders *lenders, int socket, bool willing, kl_lender_end **out);
/* Lends the body and appends its note, or returns false if the body must go through the socket. Pieces that
 * have no owner, or are not in shared memory, are copied there. `lender` may be NULL. */
bool kl_shm_transport_lend(kl_lender_end *lender, const kl_pieces *body, kl_buf *note);
/* Call it when the lender's connection has ended. It accepts NULL. */
void kl_shm_transport_retire(kl_lender_end *lender);
/* Releases the loans that have been returned. With `thorough`, which costs system calls, it also frees the
 * retired lenders whose borrowers are gone. */
void kl_shm_transport_collect(kl_lenders *lenders, bool thorough);
/* Call it once all lenders are retired. Memory that is still on loan is never reused, since a peer may be
 * reading it. */
void kl_shm_transport_free(kl_lenders *lenders);

/* Takes over the descriptors, and returns a view of the peer's shared memory, which the caller releases. If
 * it returns NULL, the peer will lend us nothing. */
kl_blob *kl_shm_transport_accept(const uint8_t offer[KL_OFFER_BYTES], int passed[2], bool willing);
/* Sets `body` to the note's pieces, and returns their owner, with one reference. Releasing the last reference
 * returns the loan. Returns NULL for an invalid note, or if out of memory. `view` may be NULL. */
kl_blob *kl_shm_transport_borrow(kl_blob *view, kl_span note, kl_pieces *body);

#endif
