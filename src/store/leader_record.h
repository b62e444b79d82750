/* leader_record.h: the two values that a job keeps in its store. Both are JSON of this one shape. */
#ifndef KL_STORE_LEADER_RECORD_H
#define KL_STORE_LEADER_RECORD_H

#include "base/fs.h"
#include "proto/master_link.h"
#include "store/store.h"

#define KL_DEFAULT_JOB_NAME "default"
/* This key names the current master, and lives under its lease. The term in it is 0 until that master has
 * chosen one. */
#define KL_LEADER_KEY "leader"
/* This key is a copy that has no lease. It keeps the last term given out, and a finished job's folder. */
#define KL_LAST_KEY "last"

typedef struct {
    kl_revision revision; /* If this is 0, the key is absent and the other fields are zero. */
    kl_leader leader;
    kl_path folder;
} kl_leader_record;

/* These leave out the revision. The caller owns the JSON, which is NULL if memory runs out. */
void kl_leader_record_from_json(const json_t *json, kl_leader_record *out);
json_t *kl_leader_record_to_json(const kl_leader_record *record);

kl_code kl_leader_record_get(kl_store *store, const char *key, kl_leader_record *out, kl_error *err);
/* Works like kl_store_swap, with record->revision as the revision. */
kl_code kl_leader_record_swap(kl_store *store, const char *key, kl_leader_record *record, uint64_t lease,
                              kl_error *err);

/* Returns whether the URL gives its job a name of its own. Any job may use the default name, so that
 * identifies none. */
bool kl_url_identifies_job(const char *url);
/* Returns whether the folder, as this machine sees it, holds that job with its finished model. */
bool kl_job_is_done_in(const char *folder, uint64_t job_id);

#endif
