/* rank_store.h: the seats of a selector's pods, as all who look at them agree. The record is a Lease, named
 * after the selector, which anyone brings up to date by compare-and-set once every seat can be filled. */
#ifndef KL_LAUNCH_RANK_STORE_H
#define KL_LAUNCH_RANK_STORE_H

#include "launch/rank_assignment.h"

/* Set the first five fields, which it borrows, and zero the rest. */
typedef struct {
    kl_kube *kube;
    const char *selector;
    uint32_t count;    /* as in kl_rank_assignment_assign */
    bool only_looks;   /* never writes the record */
    const kl_log *log; /* told once if the record is forbidden */

    kl_rank_assignment seats; /* final if all are taken, else a forecast */
    uint32_t generation;      /* how often the record has changed */
    kl_rank_assignment recorded;
    bool forbidden, warned;
    kl_error refusal;
} kl_rank_store;

/* `pods` may lag behind the server. After KL_EUNAVAILABLE, `seats` must not be used until a call succeeds. */
kl_code kl_rank_store_settle(kl_rank_store *ranks, const kl_pods *pods, kl_error *err);
void kl_rank_store_free(kl_rank_store *ranks);

#endif
