/* stored_job.h: resumes a built-in job with the settings that it began with. The defaults may have changed
 * since, so what no flag gives is read back from its spec. A flag that is given still counts, so that one
 * that differs is refused. */
#ifndef KL_MODELS_STORED_JOB_H
#define KL_MODELS_STORED_JOB_H

#include "job/spec.h"
#include "models/hyperparams.h"

/* Returns the spec of the built-in job in `folder`, which may be NULL. The caller frees it. Returns NULL for
 * any other job, and for a folder that cannot be read, which the job's own checks then report. The other
 * functions take that NULL too. */
kl_spec *kl_stored_job_find(const char *folder);
bool kl_stored_job_is_format1(const kl_spec *spec);
/* Fills in options before kl_hyperparams_make. They borrow from `spec`. */
void kl_stored_job_fill(const kl_spec *spec, kl_train_options *options);
/* Reads the job's transforms into `features`, if that is empty and they fit the columns. */
void kl_stored_job_features(const kl_spec *spec, const kl_columns *columns, kl_features *features);
/* Restores the defaults that no option stands for. Says whether the epochs or a rate changed. */
bool kl_stored_job_restore(const kl_spec *spec, const kl_train_options *options, kl_hyperparams *params);
/* What to declare as --threads. Threads change no bit of a built-in model, so every job declares 1, whatever
 * its workers use, but for one of format 1, which goes on with what it stored. */
const char *kl_stored_job_threads(const kl_spec *spec);

#endif
