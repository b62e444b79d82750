/* partitions.h: how a server comes to hold partitions, and applies commits to them. Running out of memory in
 * any of these functions fails the job. */
#ifndef KL_PSERVER_PARTITIONS_H
#define KL_PSERVER_PARTITIONS_H

#include "pserver/state.h"

/* Carries out an INSTALL, the last stage of a recovery. The server keeps its partitions and catches up on
 * missed commits, or restores them in the background, or starts them empty. It then sends INSTALLED. A spare
 * drops all that it holds, and sends nothing. */
void kl_partitions_install(kl_pserver *s, const kl_frame *frame, const kl_message *install);
/* Carries out a MEASURE: sends the squared norm of the step's gradient, for each partition of which this
 * server is the primary. */
void kl_partitions_measure(kl_pserver *s, const kl_message *measure);
/* Applies the next commit. Returns false if it does not follow the last one, names an attempt that is not
 * staged, or cannot be applied. The server then holds nothing. */
bool kl_partitions_commit(kl_pserver *s, kl_span commit);
/* Drops the partitions, along with the attempts, snapshots and transfer that depend on them. */
void kl_partitions_wipe(kl_pserver *s);

#endif
