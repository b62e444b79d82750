/* master_query.h: asks a master one question, from outside the job. Any thread may call. */
#ifndef KL_PROTO_MASTER_QUERY_H
#define KL_PROTO_MASTER_QUERY_H

#include <jansson.h>

#include "net/job_secret.h"
#include "proto/message.h"

/* Sends a message that the master answers with a REPORT, and waits for the status, which the caller then
 * owns. Returns KL_ENOTFOUND if the master `master_id` is certainly not at that address, KL_EUNAVAILABLE if
 * no answer comes in time, and KL_ECONFLICT if a process of that job is there but refuses this access. */
kl_code kl_ask(const kl_access *access, const char *address, uint64_t master_id, const kl_message *question,
               uint32_t timeout_ms, json_t **status, kl_error *err);

#endif
