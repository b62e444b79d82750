/* checkpoint_writer.h: writes a server's share of a checkpoint. It copies one batch at a time between steps,
 * and an I/O task writes each, so training does not wait for storage. */
#ifndef KL_PSERVER_CHECKPOINT_WRITER_H
#define KL_PSERVER_CHECKPOINT_WRITER_H

#include "pserver/state.h"

/* Carries out a SAVE, and abandons any earlier one. The master gets SAVED once it has succeeded or failed. */
void kl_pserver_save(kl_pserver *s, const kl_message *save);
/* A partition has only one snapshot, which serves either a checkpoint or a transfer. This ends whichever is
 * under way, and tells the master nothing. */
void kl_pserver_abandon_snapshots(kl_pserver *s);
/* Frees a writer that no I/O task is using. It accepts NULL. */
void kl_pserver_free_writer(kl_block_writer *writer);

#endif
