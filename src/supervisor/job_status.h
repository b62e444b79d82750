/* job_status.h: how a job is doing, seen from outside it. */
#ifndef KL_SUPERVISOR_JOB_STATUS_H
#define KL_SUPERVISOR_JOB_STATUS_H

#include <jansson.h>

#include "proto/message.h"
#include "storage/storage.h"

/* What the job last wrote down; NULL if nothing. The caller owns it. */
json_t *kl_status_recorded(kl_storage *storage);
/* Puts a question to the master that a status names. NULL unless it answers in time; the caller owns the
 * answer. */
json_t *kl_status_ask(kl_storage *storage, const json_t *recorded, const kl_message *question,
                      uint32_t timeout_ms);
/* The best that can be had within a tenth of a second, whatever is dead or frozen. The caller owns *out. */
kl_code kl_status_now(kl_storage *storage, json_t **out, kl_error *err);
/* For a supervisor, while it has no master: records this state, with what earlier masters left. `error` may
 * be NULL. */
void kl_status_record(kl_storage *storage, const char *state, const char *error);

#endif
