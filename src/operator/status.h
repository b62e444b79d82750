/* status.h: a job's status, from its pods and its master's report. No I/O.
 *
 * The report is that of `kilter status --json`, with four more fields: reported_at, watched_since,
 * furthest_step, and advanced_at, when that step was reached. Times are seconds since 1970. Once the job is
 * done, the keys of finished_pods name the workers whose training loop has ended. */
#ifndef KL_OPERATOR_STATUS_H
#define KL_OPERATOR_STATUS_H

#include "operator/observed_state.h"

/* Computes a TrainingJob's status, which the caller owns. Once an outcome has been recorded, that is the
 * status. */
json_t *kl_training_status(const kl_training_job *job, const kl_observed *observed, int64_t now_s);
/* Builds a status from its parts. The caller owns it. */
json_t *kl_training_status_of(const kl_training_job *job, const char *phase, const char *reason,
                              const char *message, int64_t now_s);

static inline bool kl_has_ended(const json_t *status) {
    return kl_is_at(status, "phase", "Succeeded") || kl_is_at(status, "phase", "Failed");
}

/* Returns a line such as "Running, 3/4 workers, step 812/2345, loss 0.41: Unschedulable: ...". */
kl_path kl_training_status_line(const json_t *status);

#endif
