/* master_query.h: one question to a master, from outside the job. */
#ifndef KL_PROTO_MASTER_QUERY_H
#define KL_PROTO_MASTER_QUERY_H

#include <jansson.h>

#include "net/access.h"
#include "proto/message.h"

/* Sends a message that is answered with a REPORT, and waits for the status, which the caller then owns.
 * KL_ENOTFOUND: the master `master_id` is certainly not at that address. KL_EUNAVAILABLE: no answer in time.
 * KL_ECONFLICT: a process of that job is there, and refuses this access. */
kl_code kl_ask(const kl_access *access, const char *address, uint64_t master_id, const kl_message *question,
               uint32_t timeout_ms, json_t **status, kl_error *err);

#endif
