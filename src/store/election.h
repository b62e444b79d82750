/* election.h: electing a job's master through the store or, if the job is in a bucket and has none, through
 * claims there (storage/claims.h), whose value is the leader record. One thread at a time may call.
 *
 * The lease only keeps candidates out of each other's way. Safety comes from the term, so a leader that is
 * certainly dead is replaced at once, and one that cannot reach the store carries on. */
#ifndef KL_STORE_ELECTION_H
#define KL_STORE_ELECTION_H

#include "proto/master_link.h"

typedef struct kl_election kl_election;

/* `url` is as in kl_store_open. Borrows `storage`, the job's folder. The caller owns *out, which is NULL on
 * failure. */
kl_code kl_election_open(const char *url, kl_storage *storage, const kl_log *log, kl_election **out,
                         kl_error *err);
void kl_election_close(kl_election *election); /* accepts NULL */

/* Tries once to become the leader. On success self->term is set above `least_term`, and a thread renews the
 * lease from then on. Try again after KL_EUNAVAILABLE, and after KL_EAGAIN, which means that another master
 * leads; the call has then already waited a moment. */
kl_code kl_election_try(kl_election *election, kl_leader *self, uint32_t least_term, kl_error *err);
/* After KL_EAGAIN: waits a moment, and returns whether the master that leads still answers. It asks neither
 * the store nor the job's folder, so a standby that stays in this call costs a bucket no request. */
bool kl_election_leader_answers(kl_election *election);
/* Once the election is won, this tells whether the store has since named another master. */
bool kl_election_is_lost(const kl_election *election);

#endif
