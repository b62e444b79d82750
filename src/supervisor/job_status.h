/* job_status.h: how a job is doing, seen from outside it. */
#ifndef KL_SUPERVISOR_JOB_STATUS_H
#define KL_SUPERVISOR_JOB_STATUS_H

#include <jansson.h>

#include "proto/message.h"

/* What the job last wrote down; NULL if nothing. The caller owns it. */
json_t *kl_status_recorded(const char *folder);
/* Puts a question to the master that a status names. NULL unless it answers in time; the caller owns the
 * answer. */
json_t *kl_status_ask(const char *folder, const json_t *recorded, const kl_message *question,
                      uint32_t timeout_ms);
/* The best that can be had within a tenth of a second, whatever is dead or frozen. The caller owns *out. */
kl_code kl_status_now(const char *folder, json_t **out, kl_error *err);
/* For a supervisor, while it has no master: records this state, with what earlier masters left. `error` may
 * be NULL. */
void kl_status_record(const char *folder, const char *state, const char *error);

#endif
