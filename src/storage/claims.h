/* claims.h: one process at a time holds a role, on storage that offers no more than put-if-absent.
 *
 * The claims to a role are the objects SERIES/1, SERIES/2 and so on. Whoever creates the next one holds the
 * role, and keeps rewriting that object to show that it is alive. None is ever deleted, so no number is won
 * twice. Others time a holder's silence by their own clock, and may be wrong: a holder that was only slow
 * finds out later that it has a successor. So a claim keeps processes out of each other's way, and no more.
 */
#ifndef KL_STORAGE_CLAIMS_H
#define KL_STORAGE_CLAIMS_H

#include "storage/storage.h"

/* What one observer knows of the newest claim. It starts zeroed but for the first two fields. */
typedef struct {
    kl_storage *storage;
    kl_path series;
    uint32_t number;     /* It is 0 if there is no claim. */
    json_t *claim;       /* The observer owns it. */
    uint64_t changed_ms; /* When the claim was last seen to change, or when storage last failed. */
    bool was_renewed;    /* It has been rewritten since it was first seen. */
} kl_claim_view;

/* Looks for a newer claim, which takes one request while there is none. */
kl_code kl_claim_view_advance(kl_claim_view *view, kl_error *err);
/* Does that, and also looks whether the holder has renewed. */
kl_code kl_claim_view_refresh(kl_claim_view *view, kl_error *err);
/* Borrows what the holder said of itself. It is NULL if there is no claim. */
json_t *kl_claim_view_value(const kl_claim_view *view);
/* Whether the role is free: it was never claimed or has been released, its holder was a process of this
 * machine that has ended, or it has missed three renewals. */
bool kl_claim_view_is_free(const kl_claim_view *view);
/* For an observer that cannot wait. It compares two machines' clocks, so nothing may be decided by it. */
bool kl_claim_view_seems_held(const kl_claim_view *view);
void kl_claim_view_free(kl_claim_view *view);

typedef struct kl_claim kl_claim;

/* Creates the claim after the view's, and renews it every period_ms on a thread. It borrows `value`, which
 * may be NULL. KL_ECONFLICT means that another was quicker. The caller owns *out, which is NULL on failure.
 */
kl_code kl_claim_take(const kl_claim_view *view, json_t *value, uint32_t period_ms, kl_claim **out,
                      kl_error *err);
/* Whether a later claim has been seen. Any thread may call. */
bool kl_claim_is_lost(const kl_claim *claim);
/* Tells the others that they need not wait, if storage answers. Accepts NULL. */
void kl_claim_release(kl_claim *claim);

#endif
