/* catalog.h: a job's checkpoints together: finding the newest, and deleting the old. */
#ifndef KL_CHECKPOINT_CATALOG_H
#define KL_CHECKPOINT_CATALOG_H

#include "checkpoint/manifest.h"

/* The names of all that were begun, oldest first. The caller frees them, also after a failure. */
kl_code kl_catalog_list(kl_storage *storage, kl_strings *names, kl_error *err);

/* The highest term that has begun a checkpoint, or 0. */
kl_code kl_catalog_term(kl_storage *storage, uint32_t *term, kl_error *err);

/* Finds the newest sound manifest whose name sorts before `below` ("" for any), and adds a line to `damaged`
 * for each unsound one on the way. *out has no name if there is none; the caller frees it. */
kl_code kl_catalog_newest(kl_storage *storage, const kl_catalog *catalog, const char *below, kl_manifest *out,
                          kl_strings *damaged, kl_error *err);

/* The checkpoint of the best step, if that is an earlier step than the commit's. Otherwise the name is empty,
 * and the job's model is the commit's own. */
kl_checkpoint_name kl_commit_best_checkpoint(const kl_commit *commit);
/* Reads the checkpoint that holds the model of a job whose last checkpoint is `last`: that of its best step,
 * or else `last` again. The caller frees *out, also after a failure. */
kl_code kl_catalog_best(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *last,
                        kl_manifest *out, kl_error *err);
/* The same for a job that ended at `last_step`. KL_ENOTFOUND if that step has no sound manifest. */
kl_code kl_catalog_model(kl_storage *storage, const kl_catalog *catalog, int64_t last_step, kl_manifest *out,
                         kl_error *err);

/* Deletes old checkpoints, given the master's two newest. It keeps those two, and the newest checkpoint that
 * shares no file with `newer`, so that one damaged file cannot cost them all. With `pins` it also keeps the
 * best checkpoint that each of those names, and for `newer`'s the newest before it that shares no file with
 * it. It deletes nothing once a later master has begun a checkpoint. */
kl_code kl_catalog_tidy(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *newer,
                        const kl_manifest *older, bool pins, kl_error *err);

#endif
