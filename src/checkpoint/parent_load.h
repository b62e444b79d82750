/* parent_load.h: fills a server's partitions from the job's parent, before step 0. */
#ifndef KL_CHECKPOINT_PARENT_LOAD_H
#define KL_CHECKPOINT_PARENT_LOAD_H

#include <stdatomic.h>

#include "checkpoint/parent_source.h"
#include "params/partition.h"

/* `parts` has an entry for each partition of `spec`. Those that are open, and that the spec inherits, are
 * filled. Beside them it holds one of the parent's partitions, or a few MiB of its model file. It gives up
 * early, with KL_OK, once *cancelled is set. After that or a failure the parts can only be closed. `storage`
 * is as in kl_parent_source_open. */
kl_code kl_parent_load(const kl_spec *spec, kl_storage *storage, kl_part *parts, const atomic_bool *cancelled,
                       kl_error *err);

#endif
