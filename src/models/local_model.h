/* local_model.h: a model that trains within this process, with the optimizers and the table that a job's
 * servers would run. */
#ifndef KL_MODELS_LOCAL_MODEL_H
#define KL_MODELS_LOCAL_MODEL_H

#include "models/learner.h"
#include "params/table.h"

/* It must not be moved once open. */
typedef struct {
    kl_learner learner;
    uint64_t steps;
    kl_budget budget;
    kl_distinct keys;
    kl_rows gradients;
    KL_LIST(float) rows;
    kl_table *table; /* NULL if the model has none. */
} kl_local_model;

/* Opens a model like that of `like`, with initial weights. Close it also after a failure. */
kl_code kl_local_model_open(kl_local_model *model, const kl_learner *like, const kl_columns *columns,
                            uint64_t epoch_steps, kl_error *err);
void kl_local_model_close(kl_local_model *model); /* accepts a zeroed one */
/* Takes one step, with the learning rates times `rate`. */
kl_code kl_local_model_step(kl_local_model *model, const kl_batch *batch, double rate, kl_error *err);

#endif
