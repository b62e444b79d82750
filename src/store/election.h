/* election.h: becoming a job's master, and staying it.
 *
 * The lease only keeps candidates from getting in each other's way. Safety comes from the term, so a leader
 * that is certainly dead is replaced at once, and one that cannot reach the store carries on. */
#ifndef KL_STORE_ELECTION_H
#define KL_STORE_ELECTION_H

#include "proto/master_link.h"

typedef struct kl_election kl_election;

/* `url` as in kl_store_open; `folder` is absolute. The caller owns *out. */
kl_code kl_election_open(const char *url, kl_storage *storage, const kl_log *log, kl_election **out,
                         kl_error *err);
void kl_election_close(kl_election *election); /* accepts NULL */

/* One try. On success self->term is set, above `least_term`, and the lease is kept up in the background.
 * After KL_EAGAIN (another leads, and a moment has passed) or KL_EUNAVAILABLE, try again. */
kl_code kl_election_try(kl_election *election, kl_leader *self, uint32_t least_term, kl_error *err);
/* After a success: whether the store now names another master. */
bool kl_election_is_lost(const kl_election *election);

#endif
