/* descendants.h: the processes below this one, as /proc shows them. */
#ifndef KL_LAUNCH_DESCENDANTS_H
#define KL_LAUNCH_DESCENDANTS_H

#include <sys/types.h>

#include "base/util.h"

typedef struct {
    pid_t pid, parent, group;
    unsigned long long born; /* The start time tells the process from a later one with its pid. */
} kl_descendant;

typedef KL_LIST(kl_descendant) kl_descendants;

/* Replaces *out with this process's live descendants, except `strangers` and whatever is below them. It finds
 * none if /proc is missing, or belongs to another pid namespace. */
void kl_find_descendants(const kl_descendants *strangers, kl_descendants *out);

#endif
