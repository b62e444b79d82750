#include "supervisor/job_status.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/system_info.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "monitor/stall_diagnosis.h"
#include "proto/master_query.h"

enum { PROMPT_MS = 60, DISTANT_MS = 1000 };

static json_t *read_or_null(kl_storage *storage, const char *name) {
    json_t *json;
    kl_error ignored;
    kl_storage_get_json(storage, name, &json, &ignored);
    return json;
}

kl_code kl_status_ask(kl_storage *storage, const kl_control *control, const kl_message *question,
                      uint32_t timeout_ms, json_t **answer, kl_error *err) {
    uint64_t job_id;
    kl_access access;
    *answer = NULL;
    if (!control->master.id) return kl_fail(err, KL_ENOTFOUND, 0, "the job has no master");
    if (kl_job_dir_id(storage, &job_id, err) ||
        kl_access_of_job(storage->url.text, job_id, false, &access, err))
        return err->code;
    return kl_ask(&access, control->master.address, control->master.id, question, timeout_ms, answer, err);
}

/* Removes what held only while the report's master ran, and leaves the job's history. */
static void forget_master(json_t *status) {
    json_object_del(status, "poison");
    json_object_del(status, "size");
    json_object_del(status, "advice");
    json_object_del(json_object_get(status, "master"), "id");
    json_object_del(json_object_get(status, "master"), "folder");
    json_object_update_new(status, json_pack("{sn s[] ss}", "url", "processes", "waiting_for", "a master"));
}

/* The report may be missing or out of date, so it supplies only the figures. The state is the record's. */
static json_t *last_report(kl_storage *storage, const kl_control *control) {
    static const char *const states[] = {[KL_RUN_STOPPED] = "stopped",
                                         [KL_RUN_RUNNING] = "running",
                                         [KL_RUN_DONE] = "done",
                                         [KL_RUN_FAILED] = "failed"};
    json_t *status = read_or_null(storage, KL_STATUS_FILE);
    if (!status)
        status = json_pack("{sn si si sn s[]}", "state", "step", 0, "total_steps", 0, "url", "processes");
    if (!control->master.id) forget_master(status);
    if (control->state != KL_RUN_RUNNING) json_object_set_new(status, "processes", json_array());
    json_object_set_new(status, "state", json_string(states[control->state]));
    json_object_del(status, "error");
    json_object_del(status, "storage_error");
    if (control->state == KL_RUN_FAILED) json_object_set_new(status, "error", kl_json_text(control->error));
    return status;
}

void kl_status_record(kl_storage *storage, kl_run_state state, const char *error) {
    kl_control control = {.state = state};
    kl_error ignored;
    snprintf(control.error, sizeof control.error, "%s", error ? error : "");
    kl_control_reset(storage, state, error, &ignored);
    json_t *status = last_report(storage, &control);
    if (status) kl_storage_put_json(storage, KL_STATUS_FILE, status, KL_PUT_REPORT, &ignored);
    json_decref(status);
}

/* The master lists its members, but may not have heard of a death yet, or may be dead itself. */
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

kl_code kl_status_within(kl_storage *storage, uint32_t timeout_ms, json_t **out, kl_error *err) {
    uint64_t id;
    *out = NULL;
    kl_code rc = kl_job_dir_id(storage, &id, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0, "%s holds no job: name the folder that was given as --out",
                       storage->url.text);
    if (rc) return rc;
    kl_control control;
    rc = kl_control_read(storage, &control, err);
    if (rc == KL_EUNAVAILABLE) return rc;
    bool has_record = !rc;
    rc = KL_OK;
    if (control.state == KL_RUN_RUNNING && kl_job_dir_is_copy(storage, control.master.folder.text))
        control = (kl_control){.state = KL_RUN_STOPPED};
    bool running = control.state == KL_RUN_RUNNING;
    json_t *answer = NULL;
    if (running)
        rc = kl_status_ask(storage, &control, &(kl_message){.type = KL_QUERY}, timeout_ms, &answer, err);
    json_t *status = answer ? answer : last_report(storage, &control);
    if (!status) return kl_fail_memory(err);

    json_t *processes = json_object_get(status, "processes");
    drop_the_dead(processes);
    if (kl_job_dir_is_done(storage)) {
        mark_done(status, storage);
    } else if (!answer && (running || !has_record)) {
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

kl_code kl_status_now(kl_storage *storage, json_t **out, kl_error *err) {
    kl_storage polled = kl_storage_impatient(storage, NULL);
    return kl_status_within(&polled, kl_storage_is_remote(storage) ? DISTANT_MS : PROMPT_MS, out, err);
}
