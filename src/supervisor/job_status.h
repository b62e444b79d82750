/* job_status.h: a job's status, as a process outside the job finds it out. Any thread may call these. */
#ifndef KL_SUPERVISOR_JOB_STATUS_H
#define KL_SUPERVISOR_JOB_STATUS_H

#include <jansson.h>

#include "job/control.h"
#include "proto/message.h"

/* Sends one message to the master that `control` names, and waits for the status that it answers with. The
 * caller owns *answer, which is NULL on failure. KL_ECONFLICT or KL_EINVAL means that access was refused. */
kl_code kl_status_ask(kl_storage *storage, const kl_control *control, const kl_message *question,
                      uint32_t timeout_ms, json_t **answer, kl_error *err);
/* Gives the master's answer, or else the job's state from the control record with the figures of the last
 * report. The caller owns *out. */
kl_code kl_status_within(kl_storage *storage, uint32_t timeout_ms, json_t **out, kl_error *err);
/* The same within a tenth of a second, whatever is dead or frozen, or within seconds for a bucket. */
kl_code kl_status_now(kl_storage *storage, json_t **out, kl_error *err);
/* For a supervisor that has no master running: stores the state and the error, which may be NULL, in the
 * control record and in the report. A failure is ignored, since the master reports an unwritable folder. */
void kl_status_record(kl_storage *storage, kl_run_state state, const char *error);

#endif
