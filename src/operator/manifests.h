/* manifests.h: the ordinary Kubernetes objects that run a job. No I/O, but a Secret is drawn
 * at random each time. */
#ifndef KL_OPERATOR_MANIFESTS_H
#define KL_OPERATOR_MANIFESTS_H

#include "operator/training_job.h"

/* Returns the objects in the order in which to create them. The caller owns the array, which is NULL if out
 * of memory. */
json_t *kl_manifests(const kl_training_job *job, uint32_t workers);

kl_path kl_record_name(const char *job_name);
kl_path kl_output_name(const char *job_name); /* This ConfigMap keeps the last output of stopped pods. */
json_t *kl_record_spec(const kl_training_job *job); /* Returns the text for the record's data.spec. */

#endif
