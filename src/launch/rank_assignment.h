/* rank_assignment.h: which pod has which rank. It does no I/O, and the same inputs give the same seats
 * everywhere. */
#ifndef KL_LAUNCH_RANK_ASSIGNMENT_H
#define KL_LAUNCH_RANK_ASSIGNMENT_H

#include "launch/pod_watch.h"

enum { KL_MAX_RANKS = 2048 }; /* so that their record fits in an annotation */

typedef struct {
    char uid[48], ip[48]; /* zeroed: vacant */
} kl_rank_holder;

typedef KL_LIST(kl_rank_holder) kl_rank_assignment; /* by rank */

/* Replaces *out with `count` seats, or as many as it takes if that is 0. False if out of memory.
 *
 * A holder in `before` keeps its seat until it fails or is deleted. One that has succeeded keeps it too,
 * unless the live pods are of a later run: they have another controller, or every holder has succeeded.
 * A vacant seat goes to the pod that asks for it. The rest go to the oldest live pods, in the order of their
 * addresses as texts.
 *
 * `before` is NULL where no record can be kept. Pods that have succeeded are then seated like live ones. */
bool kl_rank_assignment_assign(const kl_rank_assignment *before, const kl_pods *pods, uint32_t count,
                               kl_rank_assignment *out);

/* The same for a team without ranks: the `count` oldest live pods, whatever they ask for. */
bool kl_rank_assignment_choose_oldest(const kl_pods *pods, uint32_t count, kl_rank_assignment *out);

uint32_t kl_rank_assignment_taken(const kl_rank_assignment *seats);
int kl_rank_assignment_rank_of(const kl_rank_assignment *seats, const char *uid); /* or -1 */
bool kl_rank_assignment_equal(const kl_rank_assignment *a, const kl_rank_assignment *b);
bool kl_rank_assignment_copy(kl_rank_assignment *to,
                             const kl_rank_assignment *from); /* false if out of memory */
/* Whether there are seats, and each has a holder that has succeeded. */
bool kl_rank_assignment_are_done(const kl_rank_assignment *seats, const kl_pods *pods);

#endif
