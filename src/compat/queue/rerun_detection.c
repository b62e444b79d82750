#include "compat/queue/rerun_detection.h"

#include "base/json.h"

static uint64_t start_of(const kl_queue_process *process, uint64_t now_ms) {
    return now_ms - KL_MIN(process->age_ms, now_ms);
}

static bool is_replacement(const kl_queue_run *run, const kl_queue_process *process) {
    for (size_t i = 0; i < run->replacements.count; i++)
        if (run->replacements.at[i] == process->id) return true;
    return false;
}

void kl_queue_run_note_loss(kl_queue_run *run, uint64_t now_ms) {
    if (!run->vacancies++) run->vacant_since_ms = now_ms;
}

bool kl_queue_run_fill_vacancy(kl_queue_run *run, const kl_queue_process *process, uint64_t now_ms) {
    if (!run->vacancies || start_of(process, now_ms) < run->vacant_since_ms || is_replacement(run, process) ||
        !kl_list_push(&run->replacements, process->id))
        return false;
    run->vacancies--;
    return true;
}

bool kl_queue_run_includes(const kl_queue_run *run, const kl_queue_process *process, bool has_trainers,
                           uint64_t now_ms) {
    if (run->id && process->run) return run->id == process->run;
    return has_trainers || start_of(process, now_ms) < run->pass_began_ms || is_replacement(run, process);
}

json_t *kl_queue_run_to_json(const kl_queue_run *run) {
    return json_pack("{so sI sI sI}", "id", kl_json_id(run->id), "pass_began_ms",
                     (json_int_t)run->pass_began_ms, "vacancies", (json_int_t)run->vacancies,
                     "vacant_since_ms", (json_int_t)run->vacant_since_ms);
}

kl_queue_run kl_queue_run_from_json(const json_t *json) {
    return (kl_queue_run){.id = kl_json_get_id(json, "id"),
                          .pass_began_ms = (uint64_t)kl_json_get_integer(json, "pass_began_ms"),
                          .vacancies = (uint32_t)kl_json_get_integer(json, "vacancies"),
                          .vacant_since_ms = (uint64_t)kl_json_get_integer(json, "vacant_since_ms")};
}
