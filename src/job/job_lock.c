#include "job/job_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "job/job_dir.h"

#define CLAIMS_FOLDER "claims"

enum { RENEW_MS = 2000, LOOK_MS = 250 };

static kl_code refuse_second_run(const char *folder, kl_error *err) {
    return kl_fail(err, KL_ECONFLICT, 0, "a job is already running in %s: stop it, or choose another --out",
                   folder);
}

/* This is a lock of the open file description. Unlike flock, it can be asked about without being taken. */
static kl_code lock_file(const char *folder, bool shared, kl_folder_lock *lock, kl_error *err) {
    kl_path path = kl_path_of("%s/lock", folder);
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path.text);
    if (!fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = shared ? F_RDLCK : F_WRLCK})) {
        *lock = (kl_folder_lock){.has_fd = true, .fd = fd};
        return KL_OK;
    }
    int cause = errno;
    close(fd);
    if (cause != EAGAIN && cause != EACCES) return kl_fail(err, KL_EIO, cause, "lock %s", path.text);
    return refuse_second_run(folder, err);
}

/* The job's id is in the name, so that a job whose folder was deleted cannot disturb the next one there. */
static kl_claim_view view_of(kl_storage *storage, uint64_t job_id, const char *role) {
    return (kl_claim_view){.storage = storage,
                           .series = kl_path_of(CLAIMS_FOLDER "/%016" PRIx64 "/%s", job_id, role)};
}

kl_claim_view kl_job_masters_view(kl_storage *storage, uint64_t job_id) {
    return view_of(storage, job_id, "master");
}

/* Waits until each holder has shown itself alive, or counts as gone. */
static kl_code await_free(kl_claim_view *views, size_t count, kl_error *err) {
    for (;; kl_sleep_ms(LOOK_MS)) {
        bool are_free = true;
        for (kl_claim_view *view = views; view < views + count; view++) {
            if (kl_claim_view_refresh(view, err)) return err->code;
            if (kl_claim_view_is_free(view)) continue;
            if (view->was_renewed) return KL_ECONFLICT;
            are_free = false;
        }
        if (are_free) return KL_OK;
    }
}

/* Those who share the lock hold nothing here: the claim of whichever of them is master keeps a run out. */
static kl_code lock_bucket(const char *folder, bool shared, kl_folder_lock *lock, kl_error *err) {
    kl_storage storage;
    uint64_t job_id;
    if (kl_storage_open(&storage, folder, err) || kl_job_dir_id(&storage, &job_id, err)) return err->code;
    kl_claim_view views[] = {view_of(&storage, job_id, "run"), kl_job_masters_view(&storage, job_id)};
    kl_code rc = await_free(views, shared ? 1 : KL_COUNT(views), err);
    if (!rc && !shared) rc = kl_claim_take(&views[0], NULL, RENEW_MS, &lock->claim, err);
    for (size_t i = 0; i < KL_COUNT(views); i++) kl_claim_view_free(&views[i]);
    return rc == KL_ECONFLICT ? refuse_second_run(folder, err) : rc;
}

kl_code kl_job_lock(const char *folder, bool shared, kl_folder_lock *lock, kl_error *err) {
    *lock = (kl_folder_lock){0};
    return (kl_is_bucket_url(folder) ? lock_bucket : lock_file)(folder, shared, lock, err);
}

void kl_job_unlock(kl_folder_lock *lock) {
    if (lock->has_fd) close(lock->fd);
    kl_claim_release(lock->claim);
    *lock = (kl_folder_lock){0};
}

kl_code kl_job_lock_check(const kl_folder_lock *lock, const char *folder, kl_error *err) {
    if (!lock->claim || !kl_claim_is_lost(lock->claim)) return KL_OK;
    return kl_fail(err, KL_EFAILED, 0, "another run has taken over the job in %s while this one was silent",
                   folder);
}

static bool seems_claimed(const char *folder) {
    kl_storage storage;
    uint64_t job_id;
    kl_error ignored;
    if (kl_storage_open(&storage, folder, &ignored)) return false;
    storage.is_impatient = true;
    if (kl_job_dir_id(&storage, &job_id, &ignored)) return false;
    kl_claim_view views[] = {view_of(&storage, job_id, "run"), kl_job_masters_view(&storage, job_id)};
    bool is_held = false;
    for (size_t i = 0; !is_held && i < KL_COUNT(views); i++) {
        is_held = !kl_claim_view_advance(&views[i], &ignored) && kl_claim_view_seems_held(&views[i]);
        kl_claim_view_free(&views[i]);
    }
    return is_held;
}

bool kl_job_is_locked(const char *folder) {
    if (kl_is_bucket_url(folder)) return seems_claimed(folder);
    struct flock lock = {.l_type = F_WRLCK};
    int fd = open(kl_path_of("%s/lock", folder).text, O_RDONLY | O_CLOEXEC);
    bool locked = fd >= 0 && !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
    if (fd >= 0) close(fd);
    return locked;
}

/* The object is left there, since to delete it could make another process's test fail. */
kl_code kl_job_check_conditional_writes(kl_storage *storage, kl_error *err) {
    if (!kl_storage_is_remote(storage)) return KL_OK;
    for (int tries = 0; tries < 2; tries++) {
        kl_code rc = kl_storage_put(storage, CLAIMS_FOLDER "/test", "", 0, KL_PUT_IF_ABSENT, err);
        if (rc) return rc == KL_ECONFLICT ? KL_OK : rc;
    }
    return kl_fail(
        err, KL_EINVAL, 0,
        "the server of %s ignores conditional writes (If-None-Match), so it cannot elect a master: add "
        "--store etcd://HOST:PORT, or use a server that honours them",
        storage->url.text);
}
