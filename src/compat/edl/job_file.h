/* job_file.h: EDL's TrainingJob files (paddlepaddle.org/v1). */
#ifndef KL_COMPAT_EDL_JOB_FILE_H
#define KL_COMPAT_EDL_JOB_FILE_H

#include "operator/training_job.h"

bool kl_is_edl_job(const json_t *document);
/* Converts an EDL job to Kilter's TrainingJob, and logs each field that has no effect. The caller owns
 * *resource, which has yet to be checked. */
kl_code kl_edl_convert(const json_t *document, const kl_log *log, json_t **resource, kl_error *err);

#endif
