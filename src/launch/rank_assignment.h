/* rank_assignment.h: which pod has which rank. It does no I/O, and the same inputs give the same ranks
 * everywhere. */
#ifndef KL_LAUNCH_RANK_ASSIGNMENT_H
#define KL_LAUNCH_RANK_ASSIGNMENT_H

#include "launch/pod_watch.h"

enum { KL_MAX_RANKS = 2048 }; /* With this limit, the record of the ranks fits in an annotation. */

typedef struct {
    char uid[48], ip[48]; /* They are empty if the rank is vacant. */
} kl_rank_holder;

typedef KL_LIST(kl_rank_holder) kl_rank_assignment; /* It is indexed by rank. */

/* Replaces *out with `count` ranks, or with as many as it takes if that is 0. Returns false if memory runs
 * out. A holder in `before` keeps its rank until it fails or is deleted. One that has succeeded keeps it too,
 * unless the live pods are of a later run: they have another controller, or every holder has succeeded. A
 * vacant rank goes to the pod that asks for it. The rest go to the oldest live pods, in the order of their
 * addresses as texts. `before` is NULL where no record can be kept. Pods that have succeeded are then ranked
 * like live ones. */
bool kl_rank_assignment_assign(const kl_rank_assignment *before, const kl_pods *pods, uint32_t count,
                               kl_rank_assignment *out);

/* Does the same for a task type without ranks: it takes the `count` oldest live pods, whatever they ask for.
 */
bool kl_rank_assignment_choose_oldest(const kl_pods *pods, uint32_t count, kl_rank_assignment *out);

uint32_t kl_rank_assignment_taken(const kl_rank_assignment *assignment);
/* Returns -1 if the pod has no rank. */
int kl_rank_assignment_rank_of(const kl_rank_assignment *assignment, const char *uid);
bool kl_rank_assignment_equal(const kl_rank_assignment *a, const kl_rank_assignment *b);
/* Returns false if memory runs out. */
bool kl_rank_assignment_copy(kl_rank_assignment *to, const kl_rank_assignment *from);
/* Returns whether there are ranks, and each has a holder that has succeeded. */
bool kl_rank_assignment_are_done(const kl_rank_assignment *assignment, const kl_pods *pods);

#endif
