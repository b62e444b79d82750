#include "sim/script.h"

#include <stdlib.h>
#include <string.h>

#include "job/saved_state.h"

enum { FIRST_CALL, FIRST_PASS, SECOND_CALL, THIRD_CALL, SECOND_PASS, ACTIONS };

static size_t state_bytes(const sim_model *model) {
    return sizeof model->state + model->state.step % 5 * 100;
}

static void write_state(const sim_model *model, void *memory) {
    if (!memory) abort();
    memset(memory, 7, state_bytes(model));
    memcpy(memory, &model->state, sizeof model->state);
}

void sim_script_open(sim_model *model, kl_worker *worker) {
    kl_updater *updater = kl_worker_updater(worker);
    if (updater) write_state(model, kl_state_new(model->spec, state_bytes(model), &updater->initial_state));
}

static bool is_slot(const kl_task *task) {
    return task->kind == KL_TASK_TRAIN || task->kind == KL_TASK_EVALUATE;
}

sim_failure sim_script_begin(sim_model *model, kl_worker *worker, const kl_task *task) {
    if (is_slot(task)) return sim_model_begin(model, worker, task);
    const kl_updater *updater = kl_worker_updater(worker);
    model->keys[0] = task->step % 23;
    if (model->recipe.has_table) kl_worker_lookup(worker, 0, model->keys, task->kind == KL_TASK_CALL);
    if (task->kind == KL_TASK_LOAD) memcpy(&model->state, updater->bytes.data, sizeof model->state);
    if (task->kind == KL_TASK_RESULT && !updater->update.is_void)
        memcpy(&model->value, updater->bytes.data, sizeof model->value);
    bool is_right = task->step == model->state.step + (task->kind == KL_TASK_STEP);
    if (task->kind == KL_TASK_LOAD) is_right &= updater->bytes.size == state_bytes(model);
    if (task->kind == KL_TASK_STEP) model->state.step++;
    return is_right ? SIM_NO_FAILURE : SIM_WRONG_VERSION;
}

/* A void step goes ahead too, with whatever the tensors hold, so that it shows if it is not undone. */
static void update(sim_model *model, const kl_update *given, uint64_t seed) {
    const bool *has = given->has_gradient + SIM_FIRST_GRADIENT;
    for (size_t i = 0; has[0] && i < model->spec->job.records; i++)
        model->counts[i] -= model->gradients.counts[i];
    for (size_t i = 0; has[1] && i < SIM_MARKS; i++) model->marks[i] -= model->gradients.marks[i];
    for (size_t i = 0; (has[2] || given->is_void) && i < SIM_WEIGHTS; i++) {
        float *velocity = &model->state.velocity[i];
        *velocity = 0.5F * *velocity + model->gradients.weights[i] + (float)(seed % 7) / 64;
        model->weights[i] = 0.5F * model->weights[i] - 0.001F * *velocity + 0.01F * model->mean[1];
    }
    model->mean[1] = 0.5F * model->mean[1] + 0.01F * (float)given->loss;
    model->weights[0] += model->is_faulty;
    model->is_faulty = false;
}

/* Makes the script's next request in this step, if it has one. */
static void go_on(sim_model *model, kl_updater *updater) {
    uint64_t step = model->state.step, seed = kl_derive(model->spec->job.seed, step);
    while (model->action < ACTIONS && model->action != FIRST_PASS && kl_derive(seed, model->action) % 4)
        model->action++;
    model->is_second_pass = model->action == SECOND_PASS;
    if (model->action < ACTIONS)
        kl_updater_request(updater, model->action == FIRST_PASS || model->is_second_pass ? KL_REQUEST_PASS
                                                                                         : KL_REQUEST_CALL);
    else if (step == model->recipe.last_step)
        kl_updater_request(updater, KL_REQUEST_STOP);
    model->action++;
}

void sim_script_finish(sim_model *model, kl_worker *worker, const kl_task *task, kl_rng *nonces) {
    kl_updater *updater = kl_worker_updater(worker);
    if (is_slot(task)) {
        sim_model_finish(model, worker, task, nonces);
        return;
    }
    if (task->kind == KL_TASK_SAVE) write_state(model, kl_updater_reserve(updater, state_bytes(model)));
    if (task->kind == KL_TASK_CALL) {
        float value = model->recipe.has_nonces ? (float)kl_rng_unit(nonces) : model->weights[1];
        if (model->recipe.has_table) value += model->rows[0];
        memcpy(kl_updater_reserve(updater, sizeof value), &value, sizeof value);
    }
    if (task->kind == KL_TASK_STEP) model->action = 0;
    if (task->kind == KL_TASK_UPDATE) update(model, &updater->update, task->seed);
    for (size_t i = 0; task->kind == KL_TASK_RESULT && i < SIM_MARKS; i++) model->marks[i] += model->value;
    if (task->kind < KL_TASK_STEP)
        kl_worker_submit(worker, NULL, 0);
    else
        go_on(model, updater);
}
