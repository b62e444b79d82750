/* recovery.h: the one procedure for starting a job, taking it over, losing a server and ending a move.
 *
 *   1. Begin a new generation and fence the servers, which stop serving and report what they hold.
 *   2. Keep their copies if these make one whole version. Otherwise search for a checkpoint to roll back to.
 *   3. Install the new map and version on the holders.
 *   4. Settle: once all have answered, give the workers the map.
 *
 * It may be interrupted anywhere, and then begins again. Messages of an older generation are ignored.
 *
 * Invariant 6: the generation is of this master's term and never falls. Outside a recovery it is settled.
 * Invariant 7: from the install to the export, every partition has a holder, and every server in the map is a
 * member whose `position` is its index there. */
#ifndef KL_MASTER_RECOVERY_H
#define KL_MASTER_RECOVERY_H

#include "master/placement.h"

typedef struct {
    kl_context *ctx;
    kl_placer *placer;
    kl_generation generation;
    kl_generation settled; /* The last generation of this master's that every holder installed, or 0. */
    kl_map map;
    kl_buf map_bytes;
    uint32_t copies; /* The fewest that any partition has. */

    uint64_t since_us;
    uint64_t patience_us; /* How long a rollback waits for missing servers before it goes on with fewer. */
    bool expects_copies;  /* Servers that hold partitions may still be about to connect. */
    bool must_roll_back;  /* The servers' copies may have been restored from a damaged checkpoint. */
    kl_install_mode mode;
    kl_buf target; /* The chain of commits that is being installed. */

    kl_checkpoint_name
        damaged_from; /* Unless it is "", this checkpoint and all later ones are passed over. */
    bool saw_damage;

    /* The task owns the three fields after it while it is busy. */
    kl_master_task search;
    kl_checkpoint_name search_below;
    kl_manifest found;
    kl_strings damaged;
} kl_recovery;

void kl_recovery_free(kl_recovery *recovery);

void kl_recovery_begin(kl_recovery *recovery);
/* Has the next recovery go back to a checkpoint, even if the servers' copies are whole. */
static inline void kl_recovery_discard_copies(kl_recovery *recovery) { recovery->must_roll_back = true; }
/* For a server that joins while the others are reporting. */
void kl_recovery_fence(kl_recovery *recovery, kl_member *server);
/* Returns false if the server was not asked, or if memory runs out. */
bool kl_recovery_on_state(kl_member *server, const kl_message *state);
/* Gives missing holders their full time again, because a job that is stopping needs them for a checkpoint. */
void kl_recovery_restart_waiting(kl_recovery *recovery);

typedef enum { KL_COPIES_KEPT, KL_COPIES_AWAITED, KL_COPIES_LOST } kl_copies;
/* Installs the servers' own copies if they are whole. `heard_all` says that the spec is stored and every
 * server has reported. `moved_to` is the map that a finished move has copied to, or NULL. */
kl_copies kl_recovery_keep_copies(kl_recovery *recovery, bool heard_all, bool stopping,
                                  const kl_map *moved_to);
/* After KL_COPIES_LOST: starts the search for a checkpoint, unless more servers should join first. Returns
 * whether it did. */
bool kl_recovery_search(kl_recovery *recovery);
/* Once the search has ended: installs what it found, or an empty model if the job has never had a checkpoint.
 * Returns false if the job has failed, or if the recovery must begin again because servers are leaving. */
bool kl_recovery_roll_back(kl_recovery *recovery);
/* Returns false if the server could not install, so that the job has failed or the recovery must begin again.
 */
bool kl_recovery_on_installed(kl_recovery *recovery, kl_member *server, kl_outcome outcome);
void kl_recovery_settle(kl_recovery *recovery);

void kl_recovery_send_map(const kl_recovery *recovery, const kl_member *worker);
/* A new checkpoint is complete, so later searches may start from the newest again. */
void kl_recovery_note_checkpoint(kl_recovery *recovery);
/* Makes the next recovery roll back to a checkpoint before that one, which is damaged. */
void kl_recovery_distrust(kl_recovery *recovery, kl_checkpoint_name name, const char *damage);

#endif
