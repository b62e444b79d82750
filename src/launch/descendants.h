/* descendants.h: the processes below this one, as /proc shows them. */
#ifndef KL_LAUNCH_DESCENDANTS_H
#define KL_LAUNCH_DESCENDANTS_H

#include "base/system_info.h"
#include "base/util.h"

typedef KL_LIST(kl_process_info) kl_descendants;

/* Replaces *out with this process's live descendants, except `strangers` and whatever is below them. It finds
 * none if /proc is missing, or belongs to another pid namespace. */
void kl_find_descendants(const kl_descendants *strangers, kl_descendants *out);

#endif
