/* format1_job.h: resumes a built-in job of format 1 with the settings that it began with. Its defaults came
 * from other formulas, so they are read back from its spec. A flag that is given still counts, so that one
 * that differs is refused as in any job. */
#ifndef KL_MODELS_FORMAT1_JOB_H
#define KL_MODELS_FORMAT1_JOB_H

#include "job/spec.h"
#include "models/hyperparams.h"

/* Returns the spec of such a job in `folder`, which may be NULL. The caller frees it. Returns NULL for any
 * other job, and for a folder that cannot be read, which the job's own checks then report. */
kl_spec *kl_format1_job_find(const char *folder);
/* Fills in options before kl_hyperparams_make. They borrow from `spec`. */
void kl_format1_job_fill(const kl_spec *spec, kl_train_options *options);
/* Restores afterwards the defaults that no option stands for. */
void kl_format1_job_restore(const kl_spec *spec, const kl_train_options *options, kl_hyperparams *params);
/* What to declare as --threads. Threads change no bit of a built-in model, so every job declares 1, whatever
 * its workers use, but for one of format 1, which goes on with what it stored. `spec` may be NULL. */
const char *kl_format1_job_threads(const kl_spec *spec);

#endif
