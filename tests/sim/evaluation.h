/* evaluation.h: when simulated jobs evaluate and stop, what their evaluations log, and what must come of it.
 *
 * The monitored score is a function of the step that the weights show, so the best step and the stop are
 * known in advance. In some jobs it also has the model's marks in it, and then differs in a replay. */
#ifndef KL_SIM_EVALUATION_H
#define KL_SIM_EVALUATION_H

#include "sim/failure.h"
#include "sim/storage.h"
#include "worker/worker.h"

/* Sets the job's length in steps, its evaluations and its monitor, from its seed. */
void sim_evaluation_draw(kl_job *job);
/* Logs one slot of the evaluation of a model that has had `steps` steps, and has that mark. */
void sim_evaluation_log(const kl_job *job, kl_worker *worker, uint32_t slot, uint64_t steps, float mark);
/* Checks the records and the result of a finished job, whose model has had `steps` steps, and has that mark.
 */
sim_failure sim_evaluation_check(const kl_job *job, sim_storage *store, uint64_t steps, float mark);

#endif
