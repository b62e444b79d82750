/* checkpointer.h: takes checkpoints in the background, and makes the model file from the last one.
 *
 * Each holder writes a file of its partitions and reports their extents. Once all have, a task seals the
 * checkpoint: it stores the manifest, which makes the checkpoint exist, and deletes old checkpoints.
 *
 * Invariant 8: servers write no checkpoint during a recovery, nor during a move, because a move and a
 * checkpoint use a server's one record of what has changed.
 * Invariant 9: the model is exported only from a checkpoint of the job's last commit, or from the one that
 * this commit names as the best. */
#ifndef KL_MASTER_CHECKPOINTER_H
#define KL_MASTER_CHECKPOINTER_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    kl_manifest newest;       /* It has no name until this master has written or restored a checkpoint. */
    kl_manifest building;     /* It has a name while the servers are writing. */
    kl_checkpoint_name tried; /* The last checkpoint that was begun. */
    bool must_be_whole;       /* The next checkpoint must not build on `newest`. */
    uint64_t start_us, due_us;
    uint64_t snapshot_us;                   /* How long training stood still for the last snapshot. */
    char fault[sizeof((kl_error){0}).text]; /* Why the last one failed, or "" if it did not. */

    /* Each task owns the fields after it while it is busy. */
    kl_master_task seal;
    kl_manifest sealing;
    kl_error tidy_err;
    kl_master_task export;
    json_t *result;
} kl_checkpointer;

typedef enum {
    KL_SAVE_PENDING,    /* There is nothing for the caller to do. */
    KL_SAVE_CURRENT,    /* The last commit needs no further checkpoint. */
    KL_SAVE_NAME_TAKEN, /* A path is never written twice, so saving this commit needs a new generation. */
    KL_SAVE_SEALING,    /* The servers have finished writing. */
    KL_SAVE_FAILED,     /* The checkpoint was abandoned, and `fault` says why. It is tried again later. */
    KL_SAVE_BAD_REPLY,  /* The server broke the protocol. */
} kl_save_result;

void kl_checkpointer_free(kl_checkpointer *checkpointer);

/* Begins a checkpoint of the last commit if one is due. Call it only outside recoveries and moves. */
kl_save_result kl_checkpointer_poll(kl_checkpointer *checkpointer);
/* Whether one would begin now. If the workers run the update, it also needs a snapshot. */
bool kl_checkpointer_is_due(const kl_checkpointer *checkpointer);
/* Makes a checkpoint due now, and counts the time since `since_us` as part of its cost. */
void kl_checkpointer_on_snapshot(kl_checkpointer *checkpointer, uint64_t since_us);
/* Makes a checkpoint due now. */
void kl_checkpointer_hurry(kl_checkpointer *checkpointer);
/* With `stopping`, the log says that a failure is final. */
kl_save_result kl_checkpointer_on_saved(kl_checkpointer *checkpointer, kl_member *server,
                                        const kl_message *saved, bool stopping);
/* Call it when `seal` has ended. Returns false if the checkpoint failed. */
bool kl_checkpointer_on_sealed(kl_checkpointer *checkpointer, bool stopping);

/* A recovery has begun, so the checkpoint that the servers are writing is given up. */
void kl_checkpointer_abandon(kl_checkpointer *checkpointer);
/* A rollback has begun, so `newest` may belong to a history that is being undone. */
void kl_checkpointer_on_rollback(kl_checkpointer *checkpointer);
/* The holders have restored this checkpoint. Takes it, and leaves *manifest zeroed. */
void kl_checkpointer_take_newest(kl_checkpointer *checkpointer, kl_manifest *manifest);
/* Sets the time of this master's first checkpoint. */
void kl_checkpointer_start_timer(kl_checkpointer *checkpointer);

/* Starts to write the model file, and then `result`, which it takes. A NULL result fails the job. */
void kl_checkpointer_export(kl_checkpointer *checkpointer, json_t *result);
typedef enum {
    KL_EXPORT_DONE,
    KL_EXPORT_FAILED, /* The job has failed, or else the last checkpoint is damaged and must be taken again.
                       */
    KL_EXPORT_BEST_DAMAGED, /* Only a replay can bring the best step's weights back. */
} kl_export_result;
/* Call it when `export` has ended. */
kl_export_result kl_checkpointer_on_exported(kl_checkpointer *checkpointer, bool stopping);

#endif
