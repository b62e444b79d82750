/* script.h: the loop of a simulated worker that runs the update itself.
 *
 * The job's seed decides in which steps it makes calls, before or after its slots, and a second pass. Its
 * saved state changes size from step to step. Every gradient, value and piece of that state reaches the
 * weights, so a worker that has missed or repeated one changes the model's bytes. */
#ifndef KL_SIM_SCRIPT_H
#define KL_SIM_SCRIPT_H

#include "sim/model.h"

/* Gives the worker its initial state. */
void sim_script_open(sim_model *model, kl_worker *worker);
/* These are as sim_model_begin and sim_model_finish, for any kind of task. */
sim_failure sim_script_begin(sim_model *model, kl_worker *worker, const kl_task *task);
void sim_script_finish(sim_model *model, kl_worker *worker, const kl_task *task, kl_rng *nonces);

#endif
