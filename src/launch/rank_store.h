/* rank_store.h: the ranks of a selector's pods, as all who look at them agree. The record is a Lease, named
 * after the selector, which anyone brings up to date by compare-and-set once every rank can be filled. */
#ifndef KL_LAUNCH_RANK_STORE_H
#define KL_LAUNCH_RANK_STORE_H

#include "launch/rank_assignment.h"

/* Set the first five fields, which it borrows, and zero the rest. */
typedef struct {
    kl_kube *kube;
    const char *selector;
    uint32_t count;    /* It is as in kl_rank_assignment_assign. */
    bool only_looks;   /* The record is read but never written. */
    const kl_log *log; /* It is told once if access to the record is forbidden. */

    /* The assignment is final if every rank is taken, and otherwise a forecast. */
    kl_rank_assignment assignment;
    uint32_t generation; /* How often the record has changed. */
    kl_rank_assignment recorded;
    bool forbidden, warned;
    kl_error refusal;
} kl_rank_store;

/* `pods` may lag behind the server. After KL_EUNAVAILABLE, `assignment` must not be used until a call
 * succeeds. */
kl_code kl_rank_store_settle(kl_rank_store *ranks, const kl_pods *pods, kl_error *err);
void kl_rank_store_free(kl_rank_store *ranks);

#endif
