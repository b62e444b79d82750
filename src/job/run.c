#include "job/run.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/util.h"

const char *kl_compression_name(kl_compression compression) {
    static const char *const names[] = {"none", "bf16", "bf16-feedback"};
    return names[compression];
}

static kl_compression parse_compression(const char *name) {
    kl_compression compression = KL_BFLOAT16_FEEDBACK;
    while (compression && strcmp(name, kl_compression_name(compression)) != 0) compression--;
    return compression;
}

/* Options that a job does not use are left out, so that the stored specs of such jobs keep their text. */
static bool add_number(json_t *json, const char *name, uint64_t number) {
    return !number || !json_object_set_new(json, name, json_integer((json_int_t)number));
}

static bool add_text(json_t *json, const char *name, const char *text) {
    return !text || !json_object_set_new(json, name, json_string(text));
}

json_t *kl_run_to_json(const kl_job *job) {
    json_t *json = json_pack("{sI sI sI sI so sf si so sf sb ss si}", "records", (json_int_t)job->records,
                             "batch_size", (json_int_t)job->batch_size, "epochs", (json_int_t)job->epochs,
                             "slots", (json_int_t)job->slots, "seed", json_sprintf("%" PRIu64, job->seed),
                             "clip_norm", job->clip_norm, "schedule", (int)job->schedule.kind, "warmup_steps",
                             json_sprintf("%" PRIu64, job->schedule.warmup_steps), "final_factor",
                             job->schedule.final_factor, "evaluate", job->evaluate, "mode",
                             job->async ? "async" : "exact", "staleness", (int)job->staleness);
    if (json &&
        add_text(json, "compression", job->compression ? kl_compression_name(job->compression) : NULL) &&
        add_number(json, "max_batch_size", job->max_batch_size) &&
        add_text(json, "batch_schedule", job->batch_schedule) &&
        add_number(json, "max_steps", job->max_steps) &&
        add_number(json, "evaluate_every", job->evaluate_every) &&
        add_number(json, "evaluation_slots", job->evaluation_slots > 1 ? job->evaluation_slots : 0) &&
        add_text(json, "monitor", job->monitor) &&
        add_text(json, "monitor_mode", job->monitor_max ? "max" : NULL) &&
        add_number(json, "patience", job->patience) &&
        add_text(json, "updates", job->worker_updates ? "workers" : NULL))
        return json;
    json_decref(json);
    return NULL;
}

static uint32_t get_u32(const json_t *object, const char *key) {
    return (uint32_t)kl_json_get_integer(object, key);
}

kl_job kl_run_from_json(const json_t *json) {
    return (kl_job){
        .records = (uint64_t)kl_json_get_integer(json, "records"),
        .batch_size = get_u32(json, "batch_size"),
        .epochs = get_u32(json, "epochs"),
        .slots = get_u32(json, "slots"),
        .seed = strtoull(kl_json_get_text(json, "seed"), NULL, 10),
        .clip_norm = kl_json_get_real(json, "clip_norm"),
        .schedule = {(kl_schedule_kind)get_u32(json, "schedule"),
                     strtoull(kl_json_get_text(json, "warmup_steps"), NULL, 10),
                     kl_json_get_real(json, "final_factor")},
        .evaluate = json_is_true(json_object_get(json, "evaluate")),
        .async = !strcmp(kl_json_get_text(json, "mode"), "async"),
        .staleness = (int32_t)get_u32(json, "staleness"),
        .compression = parse_compression(kl_json_get_text(json, "compression")),
        .max_batch_size = get_u32(json, "max_batch_size"),
        .batch_schedule = json_string_value(json_object_get(json, "batch_schedule")),
        .max_steps = (uint64_t)kl_json_get_integer(json, "max_steps"),
        .evaluate_every = (uint64_t)kl_json_get_integer(json, "evaluate_every"),
        .evaluation_slots = KL_MAX(get_u32(json, "evaluation_slots"), 1),
        .monitor = json_string_value(json_object_get(json, "monitor")),
        .monitor_max = !strcmp(kl_json_get_text(json, "monitor_mode"), "max"),
        .patience = get_u32(json, "patience"),
        .worker_updates = !strcmp(kl_json_get_text(json, "updates"), "workers"),
    };
}
