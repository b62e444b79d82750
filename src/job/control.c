#include "job/control.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

#define GET_TEXT(field, object, key) snprintf(field, sizeof(field), "%s", kl_json_get_text(object, key))

static const char *const state_names[] = {"stopped", "running", "done", "failed"};

const char *kl_run_state_name(kl_run_state state) { return state_names[state]; }

static uint32_t get_u32(const json_t *object, const char *key) {
    return (uint32_t)kl_json_get_integer(object, key);
}

static void decode_master(const json_t *master, kl_control *out) {
    const json_t *given = json_object_get(master, "given");
    out->master.id = kl_json_get_id(master, "id");
    out->master.term = get_u32(master, "term");
    GET_TEXT(out->master.address, master, "address");
    GET_TEXT(out->master.folder.text, master, "folder");
    out->master.supervised = json_is_true(json_object_get(master, "supervised"));
    out->master.given_workers = get_u32(given, "workers");
    out->master.given_servers = get_u32(given, "servers");
    out->master.alive_wall_us = (uint64_t)kl_json_get_integer(master, "reported_us");
    out->batches_until = kl_json_get_integer(master, "batches_until");
    out->generation = kl_json_get_id(master, "generation");
    out->saved_wall_us = (uint64_t)kl_json_get_integer(master, "saved_us");
}

static void decode_goodput(const json_t *goodput, kl_control *out) {
    const json_t *timings = json_object_get(goodput, "timings");
    out->goodput.count = (uint32_t)KL_MIN(json_array_size(timings), KL_MOST_RECORDED_TIMINGS);
    for (uint32_t i = 0; i < out->goodput.count; i++) {
        kl_recorded_timing *t = &out->goodput.timings[i];
        json_unpack(json_array_get(timings, i), "[ii FF]", (int *)&t->workers, (int *)&t->stride, &t->slot_s,
                    &t->update_s);
    }
    out->goodput.stayed_s = kl_json_get_real(goodput, "stayed_s");
    out->goodput.returns = get_u32(goodput, "returns");
    out->goodput.returned = json_is_true(json_object_get(goodput, "returned"));
    out->workers_pinned = json_is_true(json_object_get(goodput, "pinned"));
}

/* Each field has the place that it had in the status of release 0.1.0, so this one decoder reads both. */
static void decode(const json_t *json, kl_control *out) {
    const json_t *master = json_object_get(json, "master"), *size = json_object_get(json, "size");
    const json_t *poison = json_object_get(json, "poison"), *faulty = json_object_get(json, "faulty_workers");
    for (size_t i = 0; i < KL_COUNT(state_names); i++)
        if (!strcmp(kl_json_get_text(json, "state"), state_names[i])) out->state = (kl_run_state)i;
    if (kl_status_is_live(json)) out->state = KL_RUN_RUNNING;
    GET_TEXT(out->error, json, "error");
    out->poison = (kl_poison_slot){kl_json_get_integer(poison, "step"), get_u32(poison, "stride"),
                                   get_u32(poison, "slot")};
    decode_master(master, out);
    decode_goodput(json_object_get(master, "goodput"), out);
    out->workers = get_u32(size, "workers");
    out->servers = get_u32(size, "servers");
    out->scale_requests = get_u32(json, "scale_requests");
    GET_TEXT(out->strategy, json, "strategy");
    GET_TEXT(out->batch_schedule, json, "batch_schedule");
    out->faulty_count = (uint32_t)KL_MIN(json_array_size(faulty), KL_MOST_FAULTY_WORKERS);
    for (uint32_t i = 0; i < out->faulty_count; i++) {
        const json_t *worker = json_array_get(faulty, i);
        out->faulty[i] = (kl_faulty_worker){.id = kl_json_get_id(worker, "id"),
                                            .launch = kl_json_get_id(worker, "launch"),
                                            .pid = get_u32(worker, "pid"),
                                            .step = kl_json_get_integer(worker, "step")};
        GET_TEXT(out->faulty[i].host, worker, "host");
    }
}

kl_code kl_control_read(kl_storage *storage, kl_control *out, kl_error *err) {
    json_t *json;
    *out = (kl_control){0};
    kl_code rc = kl_storage_get_json(storage, KL_CONTROL_FILE, &json, err);
    if (rc == KL_ENOTFOUND) kl_storage_get_json(storage, KL_STATUS_FILE, &json, &(kl_error){0});
    if (!json) return rc;
    decode(json, out);
    json_decref(json);
    return KL_OK;
}

json_t *kl_control_faulty_to_json(const kl_control *control) {
    json_t *list = json_array();
    for (const kl_faulty_worker *w = control->faulty; w < control->faulty + control->faulty_count; w++)
        json_array_append_new(list, json_pack("{so so sI so sI}", "id", kl_json_id(w->id), "launch",
                                              kl_json_id(w->launch), "pid", (json_int_t)w->pid, "host",
                                              kl_json_text(w->host), "step", (json_int_t)w->step));
    return list;
}

json_t *kl_poison_slot_to_json(kl_poison_slot poison) {
    return json_pack("{sI sI si}", "step", (json_int_t)poison.step, "stride", (json_int_t)poison.stride,
                     "slot", (int)poison.slot);
}

json_t *kl_size_to_json(uint32_t workers, uint32_t servers) {
    return json_pack("{sI sI}", "workers", (json_int_t)workers, "servers", (json_int_t)servers);
}

static json_t *encode_goodput(const kl_control *c) {
    json_t *timings = json_array();
    for (const kl_recorded_timing *t = c->goodput.timings; t < c->goodput.timings + c->goodput.count; t++)
        json_array_append_new(timings,
                              json_pack("[ii ff]", (int)t->workers, (int)t->stride, t->slot_s, t->update_s));
    return json_pack("{so sf si sb sb}", "timings", timings, "stayed_s", c->goodput.stayed_s, "returns",
                     (int)c->goodput.returns, "returned", c->goodput.returned, "pinned", c->workers_pinned);
}

json_t *kl_control_master_to_json(const kl_control *c) {
    return json_pack("{so sI so so sb so sI}", "id", kl_json_id(c->master.id), "term",
                     (json_int_t)c->master.term, "address", kl_json_text(c->master.address), "folder",
                     kl_json_text(c->master.folder.text), "supervised", c->master.supervised, "given",
                     kl_size_to_json(c->master.given_workers, c->master.given_servers), "reported_us",
                     (json_int_t)c->master.alive_wall_us);
}

static json_t *encode_master(const kl_control *c) {
    json_t *json = kl_control_master_to_json(c);
    if (!json_object_update_new(json,
                                json_pack("{sI so sI so}", "batches_until", (json_int_t)c->batches_until,
                                          "generation", kl_json_id(c->generation), "saved_us",
                                          (json_int_t)c->saved_wall_us, "goodput", encode_goodput(c))))
        return json;
    json_decref(json);
    return NULL;
}

json_t *kl_control_to_json(const kl_control *c) {
    return json_pack("{ss so* so* so so so so so sI}", "state", state_names[c->state], "error",
                     *c->error ? kl_json_text(c->error) : NULL, "poison",
                     c->poison.step ? kl_poison_slot_to_json(c->poison) : NULL, "master", encode_master(c),
                     "size", kl_size_to_json(c->workers, c->servers), "strategy", kl_json_text(c->strategy),
                     "batch_schedule", kl_json_text(c->batch_schedule), "faulty_workers",
                     kl_control_faulty_to_json(c), "scale_requests", (json_int_t)c->scale_requests);
}

kl_code kl_control_write(kl_storage *storage, const kl_control *control, kl_put_mode mode, kl_error *err) {
    kl_control stored;
    kl_control_read(storage, &stored, &(kl_error){0});
    if (stored.master.term > control->master.term) return KL_OK;
    json_t *json = kl_control_to_json(control);
    kl_code rc = json ? kl_storage_put_json(storage, KL_CONTROL_FILE, json, mode, err) : kl_fail_memory(err);
    json_decref(json);
    return rc;
}

kl_code kl_control_reset(kl_storage *storage, kl_run_state state, const char *error, kl_error *err) {
    kl_control control;
    kl_code rc = kl_control_read(storage, &control, err);
    if (rc == KL_ENOTFOUND && state == KL_RUN_RUNNING) return KL_OK; /* A new job has nothing to forget. */
    if (rc && rc != KL_ENOTFOUND && rc != KL_ECORRUPT) return rc;
    control.state = state;
    snprintf(control.error, sizeof control.error, "%s", error ? error : "");
    control.poison.step = 0;
    control.master.id = 0;
    *control.master.folder.text = '\0';
    return kl_control_write(storage, &control, KL_PUT_REPORT, err);
}
