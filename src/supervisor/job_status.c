#include "supervisor/job_status.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/system.h"
#include "job/control.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "monitor/diagnosis.h"
#include "proto/master_query.h"

enum { ANSWER_MS = 60 };

static json_t *read_or_null(kl_storage *storage, const char *name) {
    json_t *json;
    kl_error ignored;
    kl_storage_get_json(storage, name, &json, &ignored);
    return json;
}

json_t *kl_status_recorded(kl_storage *storage) { return read_or_null(storage, KL_STATUS_FILE); }

/* KL_ECONFLICT or KL_EINVAL if this process is not let in. */
static kl_code ask(kl_storage *storage, const json_t *recorded, const kl_message *question,
                   uint32_t timeout_ms, json_t **answer, kl_error *err) {
    const json_t *master = json_object_get(recorded, "master");
    uint64_t id = kl_json_get_id(master, "id"), job_id;
    kl_access access;
    *answer = NULL;
    if (!id) return KL_ENOTFOUND;
    if (kl_job_dir_id(storage, &job_id, err) ||
        kl_access_of_job(storage->url.text, job_id, false, &access, err))
        return err->code;
    return kl_ask(&access, kl_json_get_text(master, "address"), id, question, timeout_ms, answer, err);
}

json_t *kl_status_ask(kl_storage *storage, const json_t *recorded, const kl_message *question,
                      uint32_t timeout_ms) {
    json_t *answer;
    ask(storage, recorded, question, timeout_ms, &answer, &(kl_error){0});
    return answer;
}

static json_t *blank_status(void) {
    return json_pack("{ss si si sn s[]}", "state", "stopped", "step", 0, "total_steps", 0, "url",
                     "processes");
}

/* Leaves the job's history, and takes out what was true only while that master ran. */
static void forget_master(json_t *status, const char *state) {
    json_object_del(status, "error");
    json_object_del(status, "poison");
    json_object_set_new(status, "url", json_null());
    json_object_del(status, "size");
    json_object_del(json_object_get(status, "master"), "id");
    json_object_del(json_object_get(status, "master"), "folder");
    json_object_update_new(status,
                           json_pack("{ss s[] ss}", "state", state, "processes", "waiting_for", "a master"));
}

void kl_status_record(kl_storage *storage, const char *state, const char *error) {
    json_t *status = kl_status_recorded(storage);
    if (!status) status = blank_status();
    forget_master(status, state);
    if (error) json_object_set_new(status, "error", kl_json_text(error));
    kl_error ignored; /* A folder that cannot be written is reported by the master. */
    kl_run_state run = error ? KL_RUN_FAILED : kl_status_is_live(status) ? KL_RUN_RUNNING : KL_RUN_STOPPED;
    kl_control_reset(storage, run, error, &ignored);
    if (status) kl_storage_put_json(storage, KL_STATUS_FILE, status, KL_PUT_REPORT, &ignored);
    json_decref(status);
}

/* The master lists its members, but may not have heard of a death yet, or be dead itself. */
static void drop_the_dead(json_t *processes) {
    kl_host_name host = kl_this_host();
    for (size_t i = json_array_size(processes); i--;) {
        const json_t *process = json_array_get(processes, i);
        if (!strcmp(kl_json_get_text(process, "host"), host.text) &&
            !kl_process_is_alive((uint32_t)kl_json_get_integer(process, "pid")))
            json_array_remove(processes, i);
    }
}

static void mark_done(json_t *status, kl_storage *storage) {
    json_object_update_new(status, read_or_null(storage, KL_RESULT_FILE));
    json_object_set(status, "step", json_object_get(status, "steps"));
    json_object_set(status, "total_steps", json_object_get(status, "steps"));
    json_object_set(status, "epoch", json_object_get(status, "epochs"));
    json_object_del(status, "error");
}

kl_code kl_status_now(kl_storage *storage, json_t **out, kl_error *err) {
    uint64_t id;
    *out = NULL;
    kl_code rc = kl_job_dir_id(storage, &id, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0, "%s holds no job: name the folder that was given as --out",
                       storage->url.text);
    if (rc) return rc;
    json_t *recorded = kl_status_recorded(storage);
    if (kl_status_is_live(recorded) &&
        kl_job_dir_is_copy(storage, kl_json_get_text(json_object_get(recorded, "master"), "folder")))
        forget_master(recorded, "stopped");
    bool running = kl_status_is_live(recorded);
    json_t *answer = NULL;
    if (running) rc = ask(storage, recorded, &(kl_message){.type = KL_QUERY}, ANSWER_MS, &answer, err);
    json_t *status = answer ? answer : recorded ? json_incref(recorded) : blank_status();
    json_decref(recorded);
    if (!status) return kl_fail_memory(err);

    json_t *processes = json_object_get(status, "processes");
    drop_the_dead(processes);
    if (kl_job_dir_is_done(storage)) {
        mark_done(status, storage);
    } else if (!answer && (running || !recorded)) {
        bool alive = json_array_size(processes) || kl_job_is_locked(storage->url.text);
        json_object_update_new(status, json_pack("{ss ss}", "state", alive ? "running" : "stopped",
                                                 "waiting_for", "a master that answers"));
        kl_diagnosis_note_silence(status, kl_wall_us());
        if (alive && (rc == KL_ECONFLICT || rc == KL_EINVAL))
            json_object_set_new(status, "refused", kl_json_text(err->text));
    }
    if (!kl_status_is_live(status)) json_object_del(status, "waiting_for");
    kl_diagnosis_add(status);
    json_object_del(status, "master");
    *out = status;
    return KL_OK;
}
