/* shm_transport.h: bodies that a peer on this host reads where they lie, in our shared memory. One thread at
 * a time.
 *
 * Each end of a connection offers its shared memory, a ledger in it, and the writing end of a pipe. A frame
 * then has a note in place of its body: a line of the ledger, and a list of pieces. The lender marks that
 * line, and holds the pieces' owners, so that they are neither changed nor freed, until the borrower clears
 * it or closes the pipe, which dying does too. Neither ever waits for the other, and a loan outlasts its
 * connection and its lender: what a server has staged stays whole whatever becomes of the worker. */
#ifndef KL_NET_SHM_TRANSPORT_H
#define KL_NET_SHM_TRANSPORT_H

#include "net/io.h"

enum { KL_OFFER_BYTES = 8 };

typedef struct kl_lender_end kl_lender_end;
typedef KL_LIST(kl_lender_end *) kl_lenders;

/* Sends the offer: an empty one unless `willing`, or if no memory can be shared, and then *out is NULL. The
 * list owns *out. False if the socket did not take it. */
bool kl_shm_transport_offer(kl_lenders *lenders, int socket, bool willing, kl_lender_end **out);
/* Appends the note for that body, and is true; or is false if the body is to be sent as it is. Pieces that
 * are not in the shared memory, or have no owner, are copied there. `lender` may be NULL. */
bool kl_shm_transport_lend(kl_lender_end *lender, const kl_pieces *body, kl_buf *note);
void kl_shm_transport_retire(kl_lender_end *lender); /* its connection has ended; accepts NULL */
/* Lets go of what has been given back. With `thorough`, which takes system calls, also of the retired lenders
 * whose borrowers are gone. */
void kl_shm_transport_collect(kl_lenders *lenders, bool thorough);
/* Once all are retired. What is still out stays taken for good. */
void kl_shm_transport_free(kl_lenders *lenders);

/* Takes the descriptors, and gives the peer's shared memory, to be released; or NULL, and then nothing is
 * lent to us.
 */
kl_blob *kl_shm_transport_accept(const uint8_t offer[KL_OFFER_BYTES], int passed[2], bool willing);
/* Sets `body` to the note's pieces. Their owner is the loan, with one reference: releasing the last gives
 * them back. NULL if it is no valid note, or there is no memory. `view` may be NULL. */
kl_blob *kl_shm_transport_borrow(kl_blob *view, kl_span note, kl_pieces *body);

#endif
