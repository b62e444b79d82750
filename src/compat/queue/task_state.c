#include "compat/queue/task_state.h"

#include <stdlib.h>

#include "base/json.h"

void kl_tasks_free(kl_tasks *tasks) {
    free(tasks->open.at);
    free(tasks->run.replacements.at);
    *tasks = (kl_tasks){0};
}

kl_open_task *kl_tasks_held_by(const kl_tasks *tasks, uint64_t holder) {
    for (size_t i = 0; i < tasks->open.count; i++)
        if (tasks->open.at[i].holder == holder) return &tasks->open.at[i];
    return NULL;
}

kl_open_task *kl_tasks_take(kl_tasks *tasks, uint64_t holder, uint64_t ticket) {
    size_t returned = 0;
    for (size_t i = 0; i < tasks->open.count; i++) returned += !tasks->open.at[i].holder;
    kl_open_task *task = kl_tasks_held_by(tasks, 0);
    if (tasks->next < tasks->count && returned < KL_MAX_RETURNED_TASKS) {
        if (!kl_list_push(&tasks->open, (kl_open_task){.task = tasks->next})) return NULL;
        tasks->next++;
        task = &tasks->open.at[tasks->open.count - 1];
    }
    if (task) *task = (kl_open_task){task->task, task->failures, holder, ticket};
    return task;
}

void kl_tasks_finish(kl_tasks *tasks, kl_open_task *task) {
    kl_list_remove(&tasks->open, (size_t)(task - tasks->open.at));
    if (tasks->open.count || tasks->next < tasks->count) return;
    tasks->pass++;
    tasks->next = 0;
    tasks->discarded_before = tasks->discarded;
    tasks->discarded = 0;
}

void kl_tasks_return(kl_tasks *tasks, kl_open_task *task) {
    kl_open_task returned = {.task = task->task, .failures = task->failures};
    kl_list_remove(&tasks->open, (size_t)(task - tasks->open.at));
    tasks->open.at[tasks->open.count++] = returned;
}

bool kl_tasks_fail(kl_tasks *tasks, kl_open_task *task, uint32_t failure_limit) {
    if (task->failures++ < failure_limit) {
        kl_tasks_return(tasks, task);
        return true;
    }
    tasks->discarded++;
    kl_tasks_finish(tasks, task);
    return false;
}

json_t *kl_tasks_to_json(const kl_tasks *tasks) {
    json_t *open = json_array();
    for (size_t i = 0; open && i < tasks->open.count; i++) {
        const kl_open_task *task = &tasks->open.at[i];
        if (!json_array_append_new(open,
                                   json_pack("[IIoI]", (json_int_t)task->task, (json_int_t)task->failures,
                                             kl_json_id(task->holder), (json_int_t)task->ticket)))
            continue;
        json_decref(open);
        return NULL;
    }
    return json_pack("{sI sI sI so sI sI so sI so}", "pass", (json_int_t)tasks->pass, "tasks",
                     (json_int_t)tasks->count, "next", (json_int_t)tasks->next, "open", open, "discarded",
                     (json_int_t)tasks->discarded, "discarded_before", (json_int_t)tasks->discarded_before,
                     "saver", kl_json_id(tasks->saver), "saver_ms", (json_int_t)tasks->saver_ms, "run",
                     kl_queue_run_to_json(&tasks->run));
}

bool kl_tasks_from_json(json_t *json, kl_tasks *out) {
    *out = (kl_tasks){.count = (uint64_t)kl_json_get_integer(json, "tasks"),
                      .next = (uint64_t)kl_json_get_integer(json, "next"),
                      .pass = (uint32_t)kl_json_get_integer(json, "pass"),
                      .discarded = (uint64_t)kl_json_get_integer(json, "discarded"),
                      .discarded_before = (uint64_t)kl_json_get_integer(json, "discarded_before"),
                      .saver = kl_json_get_id(json, "saver"),
                      .saver_ms = (uint32_t)kl_json_get_integer(json, "saver_ms"),
                      .run = kl_queue_run_from_json(json_object_get(json, "run"))};
    json_t *open = json_object_get(json, "open");
    for (size_t i = 0; i < json_array_size(open); i++) {
        json_int_t task, failures, ticket;
        const char *holder;
        if (json_unpack(json_array_get(open, i), "[IIsI]", &task, &failures, &holder, &ticket)) return false;
        kl_open_task read = {(uint64_t)task, (uint32_t)failures, strtoull(holder, NULL, 16),
                             (uint64_t)ticket};
        if (read.task >= out->next || !kl_list_push(&out->open, read)) return false;
    }
    return json_is_array(open) && out->next <= out->count &&
           (out->next < out->count || out->open.count || !out->count);
}
