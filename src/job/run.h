/* run.h: the "job" section of a spec, which says how a model is trained: on how many records, for how long,
 * on what schedule, and when it is evaluated and stops. The spec's other sections say what the model is. */
#ifndef KL_JOB_RUN_H
#define KL_JOB_RUN_H

#include <jansson.h>

#include "kilter/client.h"

#define KL_COMPRESSION_NAMES "none|bf16|bf16-feedback" /* These follow kl_compression. */
const char *kl_compression_name(kl_compression compression);

/* The job must have passed kl_sampler_settle. The caller owns the result, which is NULL if out of memory. */
json_t *kl_run_to_json(const kl_job *job);
/* The result borrows its texts from `json`, and has not been checked. */
kl_job kl_run_from_json(const json_t *json);

#endif
