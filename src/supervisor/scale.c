#include "supervisor/scale.h"

#include "base/clock.h"
#include "base/json.h"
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

static kl_code check_size(const kl_control *control, kl_size size, kl_error *err) {
    if (size.workers != KL_UNCHANGED && !(control->master.supervised && control->master.given_workers))
        return kl_fail(err, KL_EINVAL, 0,
                       "--workers: this job's workers were started one by one, so start more of them, or "
                       "send some SIGTERM");
    if (!size.servers && control->master.given_servers)
        return kl_fail(err, KL_EINVAL, 0,
                       "--servers must be at least 1, unless the job was started under all-reduce with none");
    return KL_OK;
}

static bool has_size(const kl_control *control, kl_size size) {
    return (size.workers == KL_UNCHANGED || (control->workers == size.workers && control->workers_pinned)) &&
           (size.servers == KL_UNCHANGED || control->servers == size.servers);
}

/* A copy of a job's folder names the original's master too, but its record never changes. So until the record
 * has been seen to change, the master is sent only requests that keep the size. It counts each in its record.
 * Returns KL_EAGAIN until the size is stored. */
static kl_code try_once(kl_storage *storage, const kl_control *first, kl_size size, kl_error *err) {
    kl_control control;
    if (check_running(storage, err)) return err->code;
    if (kl_control_read(storage, &control, &(kl_error){0}) || !control.master.id) return KL_EAGAIN;
    bool is_own_master = control.master.alive_wall_us != first->master.alive_wall_us;
    if (is_own_master && check_size(&control, size, err)) return err->code;
    if (is_own_master && has_size(&control, size)) return KL_OK;
    kl_message request = {KL_SCALE, .size = is_own_master ? size : (kl_size){KL_UNCHANGED, KL_UNCHANGED}};
    json_t *answer;
    kl_status_ask(storage, &control, &request, ANSWER_MS, &answer, &(kl_error){0});
    json_decref(answer);
    return KL_EAGAIN;
}

kl_code kl_scale_job(kl_storage *storage, kl_size size, kl_error *err) {
    kl_control first;
    kl_control_read(storage, &first, &(kl_error){0});
    for (uint64_t end_ms = kl_now_ms() + PATIENCE_MS; kl_now_ms() < end_ms; kl_sleep_ms(RETRY_MS)) {
        kl_code rc = try_once(storage, &first, size, err);
        if (rc != KL_EAGAIN) return rc;
    }
    return kl_fail(err, KL_EUNAVAILABLE, 0,
                   "no master of the job in %s has taken the request in %d s: see kilter status %s",
                   storage->url.text, PATIENCE_MS / 1000, storage->url.text);
}
