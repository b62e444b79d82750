/* compare_copies.h: whether the copies that the fenced servers report add up to one whole version of the
 * model. */
#ifndef KL_MASTER_COMPARE_COPIES_H
#define KL_MASTER_COMPARE_COPIES_H

#include "master/context.h"

typedef struct {
    /* The server with the latest commit of the highest generation. It is NULL unless every partition has a
     * copy on that server's chain of commits. */
    const kl_member *head;
    bool all_here; /* Every server in the head's map is a member. */
} kl_reconciled;

/* Copies from before the generation `oldest` are ignored. If there is a head, *map says which servers hold a
 * copy on its chain; otherwise *map is undefined. Servers get back the ordinals that the head's map has. */
kl_reconciled kl_reconcile_copies(kl_context *ctx, kl_generation oldest, kl_map *map);

#endif
