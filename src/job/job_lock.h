/* job_lock.h: what keeps a second run out of a job's folder. In a file system it is a lock of the kernel's,
 * and in a bucket a claim (storage/claims.h). */
#ifndef KL_JOB_JOB_LOCK_H
#define KL_JOB_JOB_LOCK_H

#include "storage/claims.h"

/* A zeroed one holds nothing. */
typedef struct {
    bool has_fd;
    int fd;
    kl_claim *claim;
} kl_folder_lock;

/* Holds the lock until kl_job_unlock. Roles that are started one by one share it. In a bucket this takes some
 * seconds if the last holder vanished on another machine. */
kl_code kl_job_lock(const char *folder, bool shared, kl_folder_lock *lock, kl_error *err);
void kl_job_unlock(kl_folder_lock *lock);
/* Fails if another run has taken the lock, as it may in a bucket that this one could not reach. */
kl_code kl_job_lock_check(const kl_folder_lock *lock, const char *folder, kl_error *err);
bool kl_job_is_locked(const char *folder);

/* Fails, with the remedy, if the folder is in a bucket whose server lets two writers create one object. */
kl_code kl_job_check_conditional_writes(kl_storage *storage, kl_error *err);
/* Gives an observer of the claims of a bucket's masters. It borrows `storage`. */
kl_claim_view kl_job_masters_view(kl_storage *storage, uint64_t job_id);

#endif
