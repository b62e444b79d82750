/* client.c: implements kilter/client.h. It checks the caller's arguments, and drives the worker's state
 * machine while the caller waits. */
#include "kilter/client.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/final_state.h"
#include "checkpoint/model_reader.h"
#include "checkpoint/parent_choice.h"
#include "client/cpu_affinity.h"
#include "client/embedded_server.h"
#include "client/spec_check.h"
#include "data/dataset/pinned_data.h"
#include "job/fingerprint.h"
#include "job/job_dir.h"
#include "job/optimizer_settings.h"
#include "job/parent.h"
#include "job/sampler.h"
#include "job/saved_state.h"
#include "job/slot_weight.h"
#include "job/supervisor_link.h"
#include "kernels/kernels.h"
#include "params/key_sort.h"
#include "store/leader_watch.h"
#include "worker/worker.h"

enum { MAX_VALUE_BYTES = 16 << 20 };
#define MAX_ROWS_BYTES ((uint64_t)1 << 30) /* This is the limit for one call. */

struct kl_client {
    kl_spec *spec;
    char *store, *folder, *build;
    uint32_t patience_ms;
    kl_log log;
    kl_host_name host;
    pid_t pid;

    kl_loop *loop;
    kl_leader_watch *leader_watch;
    kl_worker *worker;
    kl_embedded_server server;
    bool pins_to_core;
    kl_task last_slot; /* The last task that had records. Its slot decides the core. */
    kl_cpu_affinity cpu_affinity;
    kl_leader_state leader_state;
    kl_model *model; /* This is opened once the job is done. */
    kl_blob *state;  /* If the workers run the update: the initial state until it joins, and in the end the
                        final one. */

    atomic_bool draining;
    bool has_task;
    kl_task task;
    uint64_t pending_lookup; /* A hash of the lookup that gave KL_EAGAIN, or 0. */
};

static bool copy_option(char **copy, const char *given, const char *variable) {
    if (!given && variable) given = kl_environment(variable);
    *copy = given ? strdup(given) : NULL;
    return *copy || !given;
}

/* The job's folder is needed first, since it describes a parent that may have been deleted. */
static kl_code choose_parent(kl_client *client, const char *given, kl_error *err) {
    const char *supervisors = kl_environment(KL_FROM_VARIABLE), *path = given ? given : supervisors;
    if (!path || !*path) return KL_OK;
    if (given && supervisors && !kl_parent_paths_match(given, supervisors))
        return kl_fail(err, KL_EINVAL, 0, "the program starts from %s, but --from is %s: leave one out",
                       given, supervisors);
    kl_path found = {""};
    if (!client->folder && client->store &&
        kl_leader_watch_find_folder(client->store, &client->log, &found, err))
        return err->code;
    json_t *parent;
    kl_code rc = kl_parent_choose(path, client->folder ? client->folder : found.text, false, &parent, err);
    if (!rc) rc = kl_spec_set_parent(client->spec, parent, err);
    json_decref(parent);
    return rc;
}

kl_code kl_client_open(const kl_job *job, const kl_client_options *options, kl_client **out, kl_error *err) {
    static const kl_client_options defaults;
    if (!options) options = &defaults;
    *out = NULL;
    if (kl_kernels_check(err)) return err->code;
    kl_client *client = calloc(1, sizeof *client);
    if (!client) return kl_fail_memory(err);
    client->patience_ms = options->patience_ms;
    client->log = options->log;
    client->pid = getpid();
    client->pins_to_core = kl_environment(KL_FULL_HOST_VARIABLE);
    bool copied = copy_option(&client->store, options->store, "KILTER_STORE") &&
                  copy_option(&client->folder, options->folder, "KILTER_OUT") &&
                  copy_option(&client->build, options->build, NULL);
    kl_code rc = copied ? kl_spec_new(job, &client->spec, err) : kl_fail_memory(err);
    if (!rc && kl_path_or_bucket_check(client->folder, err)) rc = kl_wrap(err, "the job's folder");
    if (!rc) rc = choose_parent(client, job->start_from, err);
    if (rc)
        kl_client_close(client);
    else
        *out = client;
    return rc;
}

static void leave(kl_client *client) {
    if (client->worker) kl_finish_mark_leave(kl_client_folder(client));
    kl_embedded_server_stop(&client->server);
    kl_leader_watch_close(client->leader_watch);
    kl_loop_close(client->loop);
    kl_worker_close(client->worker);
    client->leader_watch = NULL;
    client->loop = NULL;
    client->worker = NULL;
}

void kl_client_close(kl_client *client) {
    if (!client) return;
    /* A forked child has neither the threads nor the sockets. */
    if (client->pid == getpid()) leave(client);
    kl_model_close(client->model);
    kl_blob_release(client->state);
    kl_spec_free(client->spec);
    free(client->store);
    free(client->folder);
    free(client->build);
    free(client);
}

kl_code kl_client_add_group(kl_client *client, const kl_optimizer *optimizer, kl_error *err) {
    return kl_spec_add_group(client->spec, optimizer, err);
}

kl_code kl_client_add_tensor(kl_client *client, const kl_tensor *tensor, kl_error *err) {
    bool empty = false;
    for (uint32_t axis = 0; axis < KL_MIN(tensor->rank, KL_MAX_RANK); axis++) empty |= !tensor->shape[axis];
    if (!tensor->values && !empty) return kl_fail(err, KL_EINVAL, 0, "a tensor needs its values");
    return kl_spec_add_tensor(client->spec, tensor, err);
}

kl_code kl_client_add_table(kl_client *client, const kl_table_config *table, kl_error *err) {
    if (!table->rows != !table->initial)
        return kl_fail(err, KL_EINVAL, 0, "a table has both `rows` and `initial`, or neither");
    return kl_spec_add_table(client->spec, table, err);
}

kl_code kl_client_add_alias(kl_client *client, const char *alias, const char *name, kl_error *err) {
    return kl_spec_add_alias(client->spec, alias, name, err);
}

kl_code kl_client_start_afresh(kl_client *client, const char *name, kl_error *err) {
    return kl_spec_start_afresh(client->spec, name, err);
}

kl_spec *kl_client_unsealed_spec(kl_client *client) { return client->spec; }

kl_code kl_client_add_setting(kl_client *client, const char *name, const char *value, kl_error *err) {
    return kl_spec_add_text(client->spec, "settings", name, value, err);
}

kl_code kl_client_add_metadata(kl_client *client, const char *name, const char *value, kl_error *err) {
    return kl_spec_add_text(client->spec, "metadata", name, value, err);
}

kl_code kl_client_add_fingerprint(kl_client *client, const char *name, const double *values, size_t count,
                                  double tolerance, kl_error *err) {
    if (!(tolerance >= 0 && tolerance < 1))
        return kl_fail(err, KL_EINVAL, 0, "a tolerance must be at least 0 and below 1, not %g", tolerance);
    if (count && !values) return kl_fail(err, KL_EINVAL, 0, "a fingerprint needs its values");
    return kl_spec_add_fingerprint(client->spec, name, kl_fingerprint_new(values, count, tolerance), err);
}

const kl_job *kl_client_job(const kl_client *client) { return &client->spec->job; }
uint64_t kl_client_steps(const kl_client *client) { return kl_sampler_steps(&client->spec->job); }
const char *kl_client_folder(const kl_client *client) {
    return client->folder ? client->folder : client->leader_state.storage.url.text;
}

kl_code kl_client_open_model(const kl_client *client, kl_model **out, kl_error *err) {
    *out = NULL;
    if (!client->model) return kl_fail(err, KL_EINVAL, 0, "there is no model until the job is done");
    return kl_model_open_unverified(kl_client_folder(client), out, err);
}

static bool is_slot(const kl_client *client, uint64_t step, uint32_t slot) {
    return step >= 1 && step <= kl_client_steps(client) && slot < client->spec->job.slots;
}

kl_task kl_client_peek(const kl_client *client, uint64_t step, uint32_t stride, uint32_t slot) {
    return is_slot(client, step, slot) ? kl_sampler_task(&client->spec->job, step, stride, slot)
                                       : (kl_task){.kind = KL_TASK_END};
}

void kl_client_records(const kl_client *client, const kl_task *task, uint64_t *indices) {
    if (task->kind == KL_TASK_TRAIN && is_slot(client, task->step, task->slot))
        kl_sampler_records(&client->spec->job, task->step, task->stride, task->slot, indices);
}

/* If two tensors shared memory, their pulls would overwrite each other in no fixed order. The PyTorch binding
 * has a check of its own, since it copies some tensors before it declares them, which hides their overlap
 * from this one. */
static kl_code check_no_overlap(const kl_spec *spec, kl_error *err) {
    const kl_spec_tensor *tensors = spec->tensors.at, *last = NULL;
    uint64_t *starts = calloc(spec->tensors.count + 1, sizeof *starts), end = 0;
    if (!starts) return kl_fail_memory(err);
    for (size_t t = 0; t < spec->tensors.count; t++) starts[t] = (uintptr_t)tensors[t].declared.values;
    kl_sorter order = {0};
    kl_code rc = kl_sort(&order, starts, spec->tensors.count, err);
    for (size_t i = 0; !rc && i < spec->tensors.count; i++) {
        size_t t = order.places.at[i];
        if (!tensors[t].size_bytes || !tensors[t].declared.values) continue;
        if (last && starts[t] < end)
            rc =
                kl_fail(err, KL_EINVAL, 0, "'%s' and '%s' share memory: declare one, and add an alias for it",
                        last->declared.name, tensors[t].declared.name);
        last = &tensors[t];
        end = starts[t] + last->size_bytes;
    }
    kl_sorter_free(&order);
    free(starts);
    return rc;
}

/* `kilter run --threads` decides the last bits of a gradient, so it is a setting of the job. */
kl_code kl_client_seal(kl_client *client, kl_error *err) {
    if (!client->spec->text &&
        (check_no_overlap(client->spec, err) || kl_spec_check_parent(client->spec, err)))
        return err->code;
    if (!client->spec->text && client->spec->job.worker_updates && kl_state_declare(client->spec, err))
        return err->code;
    const char *threads = kl_environment("KILTER_THREADS");
    bool undeclared =
        !client->spec->text && !json_object_get(json_object_get(client->spec->json, "settings"), "--threads");
    if (undeclared && threads && strcmp(threads, "1") != 0 &&
        kl_client_add_setting(client, "--threads", threads, err))
        return err->code;
    return kl_spec_seal(client->spec, err);
}

kl_code kl_client_spec(kl_client *client, const kl_spec **out, kl_error *err) {
    *out = client->spec;
    return kl_client_seal(client, err);
}

static kl_code open_worker(kl_client *client, const kl_hello *hello, kl_error *err) {
    if (kl_worker_open(kl_loop_io(client->loop), client->spec, hello, &client->worker, err)) return err->code;
    kl_updater *updater = kl_worker_updater(client->worker);
    if (updater && !client->state && !kl_state_new(client->spec, 0, &client->state))
        return kl_fail_memory(err);
    if (updater) KL_SWAP(updater->initial_state, client->state);
    return KL_OK;
}

static kl_code join(kl_client *client, kl_error *err) {
    kl_lifeline_join();
    client->host = kl_this_host();
    kl_hello hello = {.id = kl_random_id(),
                      .launch = kl_this_launch(),
                      .pid = (uint32_t)client->pid,
                      .host = client->host.text,
                      .build = client->build};
    if (kl_client_seal(client, err) || kl_loop_open(&client->log, &client->loop, err))
        return kl_error_code(err);
    /* Every other core already has a worker, so helper threads would only get in their way. */
    if (client->pins_to_core) kl_loop_work_alone(client->loop);
    if (!open_worker(client, &hello, err) &&
        !kl_leader_watch_open(client->store, client->folder, hello.id, client->loop, &client->log,
                              &client->leader_watch, err))
        return KL_OK;
    leave(client);
    return kl_error_code(err);
}

/* Runs one turn of the loop. Returns KL_EAGAIN once the call that began at `since_ms` has waited long enough.
 */
static kl_code turn(kl_client *client, uint64_t since_ms, kl_error *err) {
    if (client->patience_ms && kl_now_ms() - since_ms >= client->patience_ms)
        return kl_fail(err, KL_EAGAIN, 0, "still waiting");
    kl_loop_turn(client->loop, kl_worker_machine(client->worker));
    if (kl_worker_is_to_host(client->worker) && !client->server.thread.started) {
        kl_cpu_affinity_unpin(&client->cpu_affinity);
        if (kl_embedded_server_start(&client->server, client->store, kl_client_folder(client),
                                     kl_worker_link(client->worker), err))
            return err->code;
    }
    if (client->server.ended && client->server.failure.code)
        kl_link_end(kl_worker_link(client->worker), &client->server.failure);
    if (!kl_leader_watch_poll(client->leader_watch, &client->leader_state)) return KL_OK;
    /* Follow the leader before believing that the job is done: if the leader is of another job, so is that
     * news. */
    kl_worker_follow(client->worker, &client->leader_state.leader);
    if (client->leader_state.done || client->leader_state.err.code)
        kl_link_end(kl_worker_link(client->worker),
                    client->leader_state.done ? NULL : &client->leader_state.err);
    return KL_OK;
}

static kl_code copy_final_weights(const kl_client *client, const kl_model *model, kl_error *err) {
    for (size_t t = 0; t < client->spec->tensors.count; t++) {
        const kl_spec_tensor *tensor = &client->spec->tensors.at[t];
        if (!kl_tensor_is_in_model(&tensor->declared)) continue;
        kl_model_tensor saved;
        if (kl_model_find(model, tensor->declared.name, &saved, err)) return err->code;
        if (saved.size_bytes != tensor->size_bytes)
            return kl_fail(err, KL_ECORRUPT, 0, "'%s' has another size in the model file",
                           tensor->declared.name);
        if (saved.size_bytes) memcpy(tensor->declared.values, saved.values, saved.size_bytes);
    }
    return KL_OK;
}

static kl_code read_final_state(kl_client *client, kl_storage *storage, kl_error *err) {
    if (!client->spec->job.worker_updates) return KL_OK;
    kl_code rc = kl_final_state_read(storage, client->spec, &client->state, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

/* The final weights come from the model file, so a worker that starts after the end needs no other process.
 */
static kl_code finish(kl_client *client, kl_error *err) {
    const char *folder = kl_client_folder(client);
    kl_model *model = NULL;
    kl_storage storage;
    if (kl_storage_open(&storage, folder, err) || kl_job_dir_check_spec(&storage, client->spec, err) ||
        (client->leader_state.done ? kl_model_open : kl_model_open_unverified)(folder, &model, err) ||
        copy_final_weights(client, model, err) || read_final_state(client, &storage, err)) {
        kl_model_close(model);
        return kl_error_code(err);
    }
    if (!client->task.step && !kl_this_launch()) /* It never had a task, and no supervisor has said why. */
        kl_logf(&client->log,
                "the job in %s is already done, so nothing is trained: to train again, choose another folder",
                folder);
    client->model = model;
    leave(client);
    return KL_OK;
}

static kl_code check_process(const kl_client *client, kl_error *err) {
    return client->pid == getpid() ? KL_OK
                                   : kl_fail(err, KL_EINVAL, 0, "a client cannot be used in a forked child");
}

static kl_code await_task(kl_client *client, kl_task *task, kl_error *err) {
    for (uint64_t since_ms = kl_now_ms(); !client->model;) {
        if (client->draining) kl_link_leave(kl_worker_link(client->worker), 0);
        client->has_task = kl_worker_poll(client->worker, &client->task);
        if (client->has_task) {
            client->has_task = client->task.kind < KL_TASK_STEP;
            *task = client->task;
            return KL_OK;
        }
        const kl_link *link = kl_worker_link(client->worker);
        if (link->ended) *err = link->outcome;
        if (link->outcome.code == KL_EDRAINED) kl_embedded_server_hand_over(&client->server);
        if (link->ended ? err->code || finish(client, err) : turn(client, since_ms, err)) return err->code;
    }
    *task = (kl_task){.kind = KL_TASK_END,
                      .step = kl_client_steps(client),
                      .epoch = client->spec->job.epochs - 1,
                      .stride = 1};
    return KL_OK;
}

/* Workers keep their slots from step to step, so choosing the core by the slot gives each a core of its own.
 */
kl_code kl_client_next(kl_client *client, kl_task *task, kl_error *err) {
    if (check_process(client, err)) return err->code;
    if (client->has_task) return kl_fail(err, KL_EINVAL, 0, "the last task has not been submitted");
    if (!client->worker && !client->model && join(client, err)) return err->code;
    if (client->task.count) client->last_slot = client->task;
    if (client->pins_to_core && client->last_slot.count && !client->spec->job.async)
        kl_cpu_affinity_pin(&client->cpu_affinity, client->last_slot.slot, client->spec->job.slots);
    kl_code rc = await_task(client, task, err);
    if (!rc) kl_pins_note_joined();
    kl_cpu_affinity_unpin(&client->cpu_affinity);
    return rc;
}

static kl_code check_task(const kl_client *client, bool training, kl_error *err) {
    if (client->has_task && (!training || client->task.kind == KL_TASK_TRAIN)) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "that needs a task%s from kl_client_next", training ? " to train" : "");
}

static kl_updater *updater_of(const kl_client *client) {
    return client->worker ? kl_worker_updater(client->worker) : NULL;
}

static bool is_in_step(const kl_client *client) {
    return updater_of(client) && updater_of(client)->place == KL_IN_STEP;
}

static kl_code check_keys(const kl_client *client, uint32_t table, const uint64_t *keys, size_t count,
                          kl_error *err) {
    if (table >= client->spec->tables.count) return kl_fail(err, KL_EINVAL, 0, "there is no table %u", table);
    const kl_table_config *config = &client->spec->tables.at[table].declared;
    if (count > MAX_ROWS_BYTES / sizeof(float) / config->width)
        return kl_fail(err, KL_EINVAL, 0,
                       "%zu rows of '%s' are over the limit of 1 GiB a call: use more slots", count,
                       config->name);
    for (size_t i = 0; config->rows && i < count; i++)
        if (keys[i] >= config->rows)
            return kl_fail(err, KL_EINVAL, 0, "'%s' has no row %lld: it has %llu", config->name,
                           (long long)keys[i], (unsigned long long)config->rows);
    return KL_OK;
}

kl_code kl_client_lookup(kl_client *client, uint32_t table, const uint64_t *keys, size_t count, float *rows,
                         kl_error *err) {
    if (check_keys(client, table, keys, count, err)) return err->code;
    const kl_table_config *config = &client->spec->tables.at[table].declared;
    if (client->model)
        return kl_model_lookup(client->model, config->name, config->width, keys, count, rows, err);
    if ((!is_in_step(client) && check_task(client, false, err)) || check_process(client, err))
        return err->code;
    if (client->pending_lookup && client->pending_lookup != (kl_hash(keys, count * sizeof *keys, table) | 1))
        return kl_fail(err, KL_EINVAL, 0, "a lookup that gave KL_EAGAIN must be repeated with the same keys");
    if (!client->pending_lookup) kl_worker_lookup(client->worker, table, keys, count);
    client->pending_lookup = 0;
    for (uint64_t since_ms = kl_now_ms(); !kl_worker_looked_up(client->worker, rows);) {
        if (!turn(client, since_ms, err)) continue;
        client->pending_lookup = kl_hash(keys, count * sizeof *keys, table) | 1;
        return err->code;
    }
    return KL_OK;
}

kl_code kl_client_add_rows(kl_client *client, uint32_t table, const uint64_t *keys, size_t count,
                           const float *gradients, kl_error *err) {
    if (check_task(client, true, err) || check_keys(client, table, keys, count, err)) return err->code;
    if (updater_of(client) && updater_of(client)->passes > 1)
        return kl_fail(err, KL_EINVAL, 0,
                       "the table '%s' can be trained only in a step's first pass over its batch",
                       client->spec->tables.at[table].declared.name);
    kl_worker_add_rows(client->worker, table, keys, count, gradients);
    return KL_OK;
}

kl_code kl_client_tune(kl_client *client, uint32_t group, const kl_optimizer *optimizer, kl_error *err) {
    if (check_task(client, true, err) || kl_optimizer_check(optimizer, err)) return err->code;
    if (group >= client->spec->groups.count) return kl_fail(err, KL_EINVAL, 0, "there is no group %u", group);
    if (!kl_spec_suits_group(client->spec, group, optimizer))
        return kl_fail(err, KL_EINVAL, 0,
                       "group %u cannot change its kind, turn amsgrad or centering on or off, or have a "
                       "momentum unless it was declared with one",
                       group);
    kl_worker_tune(client->worker, group, optimizer);
    return KL_OK;
}

kl_code kl_client_log(kl_client *client, const char *name, double value, kl_error *err) {
    return kl_client_log_weighted(client, name, value,
                                  client->task.kind == KL_TASK_TRAIN ? client->task.count : 1, err);
}

kl_code kl_client_log_weighted(kl_client *client, const char *name, double value, double weight,
                               kl_error *err) {
    if (check_task(client, false, err)) return err->code;
    if (!isfinite(weight) || weight < 0)
        return kl_fail(err, KL_EINVAL, 0, "the weight of '%s' must be a finite number, 0 or more", name);
    json_t *utf8 = json_string(name);
    bool valid = utf8 && kl_worker_log(client->worker, name, value, weight);
    json_decref(utf8);
    if (valid) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "cannot log '%s': the limit is %d names, each of %d bytes of UTF-8",
                   name, KL_MAX_METRICS, KL_METRIC_NAME_BYTES - 1);
}

kl_code kl_client_weigh(kl_client *client, double weight, kl_error *err) {
    if (check_task(client, true, err)) return err->code;
    if (weight != KL_LOSS_IS_SUM && weight != 0 && !(weight >= KL_LEAST_WEIGHT && weight <= KL_MOST_WEIGHT))
        return kl_fail(err, KL_EINVAL, 0, "a slot's weight must be 0, or between %g and %g, not %g",
                       KL_LEAST_WEIGHT, KL_MOST_WEIGHT, weight);
    kl_worker_weigh(client->worker, weight);
    return KL_OK;
}

kl_code kl_client_set_count(kl_client *client, uint32_t records, kl_error *err) {
    if (check_task(client, true, err)) return err->code;
    client->task.count = records;
    kl_worker_set_count(client->worker, records);
    return KL_OK;
}

kl_code kl_client_submit(kl_client *client, const float *const *gradients, double loss, kl_error *err) {
    if (check_task(client, false, err) || check_process(client, err)) return err->code;
    for (size_t t = 0; gradients && t < client->spec->tensors.count; t++) {
        const kl_tensor *tensor = &client->spec->tensors.at[t].declared;
        if (tensor->role == KL_SAVED_STATE) break; /* It comes after the caller's tensors. */
        if (gradients[t] && (tensor->role != KL_PARAMETER || client->task.kind != KL_TASK_TRAIN))
            return kl_fail(err, KL_EINVAL, 0, "'%s' takes no gradient: only parameters do, in training",
                           tensor->name);
    }
    bool needs_bytes = client->task.kind == KL_TASK_SAVE || client->task.kind == KL_TASK_CALL;
    if (needs_bytes && !updater_of(client)->has_reserved)
        return kl_fail(err, KL_EINVAL, 0, "this task needs a call of kl_client_reserve");
    client->has_task = false;
    client->pending_lookup = 0;
    kl_worker_submit(client->worker, gradients, loss);
    return KL_OK;
}

kl_code kl_client_request(kl_client *client, kl_request request, kl_error *err) {
    if (!is_in_step(client) || (unsigned)request > KL_REQUEST_STOP)
        return kl_fail(err, KL_EINVAL, 0,
                       "a request needs a KL_TASK_STEP, and no other request that is open");
    kl_updater_request(updater_of(client), request);
    return KL_OK;
}

const kl_update *kl_client_update(const kl_client *client) {
    return updater_of(client) ? &updater_of(client)->update : NULL;
}

const void *kl_client_bytes(const kl_client *client, size_t *size_bytes) {
    kl_span bytes = updater_of(client) ? updater_of(client)->bytes : (kl_span){0};
    if (client->state && !kl_state_bytes(client->state, &bytes)) bytes = (kl_span){0};
    *size_bytes = bytes.size;
    return bytes.data;
}

kl_code kl_client_read_parent_state(kl_client *client, kl_error *err) {
    if (client->spec->text) return kl_fail(err, KL_EINVAL, 0, "the job has started");
    const json_t *parent = kl_spec_parent(client->spec);
    if (client->state || !json_object_get(parent, "checkpoint")) return KL_OK;
    kl_storage storage;
    kl_spec *spec = NULL;
    uint64_t id = 0;
    kl_code rc = kl_storage_open(&storage, kl_json_get_text(parent, "path"), err);
    if (!rc) rc = kl_job_dir_id(&storage, &id, err);
    /* Another job may have taken the folder of a parent that was deleted. */
    if (!rc && id == kl_json_get_id(parent, "job")) rc = kl_job_dir_read_spec(&storage, &spec, err);
    if (spec && spec->job.worker_updates) rc = kl_final_state_read(&storage, spec, &client->state, err);
    kl_spec_free(spec);
    return rc == KL_ENOTFOUND ? KL_OK : rc; /* A job that has a checkpoint outlives its parent. */
}

kl_code kl_client_reserve(kl_client *client, size_t size_bytes, void **memory, kl_error *err) {
    bool is_initial = client->spec->job.worker_updates && !client->worker && !client->model;
    bool is_value = client->has_task && client->task.kind == KL_TASK_CALL;
    if (!is_initial && !is_value && !(client->has_task && client->task.kind == KL_TASK_SAVE))
        return kl_fail(err, KL_EINVAL, 0, "no task asks for a state or a value");
    if (kl_client_seal(client, err)) return err->code;
    uint64_t limit = is_value ? MAX_VALUE_BYTES : kl_state_limit(client->spec);
    if (size_bytes > limit)
        return kl_fail(
            err, KL_EINVAL, 0, "%s has %zu bytes, and the limit is %llu: write large results to a file",
            is_value ? "the call's value" : "the saved state", size_bytes, (unsigned long long)limit);
    if (is_initial) kl_blob_release(client->state);
    *memory = is_initial ? kl_state_new(client->spec, size_bytes, &client->state)
                         : kl_updater_reserve(updater_of(client), size_bytes);
    return *memory ? KL_OK : kl_fail_memory(err);
}

void kl_client_drain(kl_client *client) { client->draining = true; }

void kl_client_fail(kl_client *client, const char *reason) {
    kl_error cause;
    kl_error_set(&cause, KL_EFAILED, 0, "%s", reason);
    if (client->worker && client->pid == getpid()) kl_link_abort(kl_worker_link(client->worker), &cause);
}
