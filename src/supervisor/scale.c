#include "supervisor/scale.h"

#include "base/clock.h"
#include "base/json.h"
#include "job/control.h"
#include "job/job_dir.h"
#include "supervisor/job_status.h"

enum { PATIENCE_MS = 15000, ANSWER_MS = 500, RETRY_MS = 10 };

static kl_code check_running(kl_storage *storage, kl_error *err) {
    json_t *status;
    if (kl_status_now(storage, &status, err)) return err->code;
    kl_code rc = kl_status_is_live(status)
                     ? KL_OK
                     : kl_fail(err, KL_EFAILED, 0,
                               "the job in %s is not running (it is %s), so it has no size to change",
                               storage->url.text, kl_json_get_text(status, "state"));
    if (json_object_get(status, "refused"))
        rc = kl_fail(err, KL_ECONFLICT, 0, "%s", kl_json_get_text(status, "refused"));
    json_decref(status);
    return rc;
}

static bool is_recorded(kl_storage *storage, kl_size size) {
    kl_control control;
    return !kl_control_read(storage, &control, &(kl_error){0}) &&
           (size.workers == KL_UNCHANGED || (control.workers == size.workers && control.workers_pinned)) &&
           (size.servers == KL_UNCHANGED || control.servers == size.servers);
}

/* KL_EAGAIN until a master has both answered and recorded it. */
static kl_code try_once(kl_storage *storage, const json_t *recorded, kl_size size, kl_error *err) {
    const json_t *master = json_object_get(recorded, "master");
    bool starts_workers = json_is_true(json_object_get(master, "supervised")) &&
                          kl_json_get_integer(json_object_get(master, "given"), "workers");
    if (!kl_json_get_id(master, "id")) return KL_EAGAIN;
    if (size.workers != KL_UNCHANGED && !starts_workers)
        return kl_fail(err, KL_EINVAL, 0,
                       "--workers: this job's workers were started one by one, so start more of them, or "
                       "send some SIGTERM");
    if (!size.servers && kl_json_get_integer(json_object_get(master, "given"), "servers"))
        return kl_fail(err, KL_EINVAL, 0,
                       "--servers must be at least 1, unless the job was started under all-reduce with none");
    json_t *answer = kl_status_ask(storage, recorded, &(kl_message){KL_SCALE, .size = size}, ANSWER_MS);
    bool taken = answer && is_recorded(storage, size);
    json_decref(answer);
    return taken ? KL_OK : KL_EAGAIN;
}

/* The order goes only to a master that has been seen to report to this folder. The report in a copy names the
 * original's master, but never changes. */
kl_code kl_scale_job(kl_storage *storage, kl_size size, kl_error *err) {
    json_t *first = kl_status_recorded(storage);
    kl_code rc = KL_EAGAIN;
    for (uint64_t end_ms = kl_now_ms() + PATIENCE_MS; rc == KL_EAGAIN && kl_now_ms() < end_ms;
         kl_sleep_ms(RETRY_MS)) {
        json_t *recorded = kl_status_recorded(storage);
        rc = check_running(storage, err);
        if (!rc) rc = json_equal(recorded, first) ? KL_EAGAIN : try_once(storage, recorded, size, err);
        json_decref(recorded);
    }
    json_decref(first);
    if (rc != KL_EAGAIN) return rc;
    return kl_fail(err, KL_EUNAVAILABLE, 0,
                   "no master of the job in %s has taken the request in %d s: see kilter status %s",
                   storage->url.text, PATIENCE_MS / 1000, storage->url.text);
}
