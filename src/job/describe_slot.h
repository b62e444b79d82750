/* describe_slot.h: says which records a slot has, for error messages. */
#ifndef KL_JOB_DESCRIBE_SLOT_H
#define KL_JOB_DESCRIBE_SLOT_H

#include "base/fs.h"
#include "kilter/client.h"

/* Returns a clause to follow the slot's name, starting with a colon. It is empty if the slot has no records.
 */
kl_path kl_name_records(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot);

#endif
