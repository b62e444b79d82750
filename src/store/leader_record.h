/* leader_record.h: the two values that a job keeps in its store. Both are JSON of this one shape. */
#ifndef KL_STORE_LEADER_RECORD_H
#define KL_STORE_LEADER_RECORD_H

#include "base/fs.h"
#include "proto/master_link.h"
#include "store/store.h"

#define KL_DEFAULT_JOB_NAME "default"
#define KL_LEADER_KEY "leader" /* under its master's lease; the term is 0 until that master has one */
#define KL_LAST_KEY                                                                                          \
    "last" /* the same, kept for good: the last term given out, and the folder of a finished job */

typedef struct {
    kl_revision revision; /* 0: absent, and all else is zero */
    kl_leader leader;
    kl_path folder;
} kl_leader_record;

kl_code kl_leader_record_get(kl_store *store, const char *key, kl_leader_record *out, kl_error *err);
/* As kl_store_swap, at record->revision. */
kl_code kl_leader_record_swap(kl_store *store, const char *key, kl_leader_record *record, uint64_t lease,
                              kl_error *err);

/* Whether the URL gives its job a name of its own. The default name is anybody's, so it identifies no job. */
bool kl_url_identifies_job(const char *url);
/* Whether the folder, as this machine sees it, holds that job with its finished model. */
bool kl_job_is_done_in(const char *folder, uint64_t job_id);

#endif
