/* optimizer_defaults.h: the part of a set of hyperparameters that chooses the optimizers and their rates. */
#ifndef KL_MODELS_OPTIMIZER_DEFAULTS_H
#define KL_MODELS_OPTIMIZER_DEFAULTS_H

#include "models/hyperparams.h"

/* KL_EINVAL for a flag that no optimizer in use would read, or whose value one refuses. */
kl_code kl_optimizers_check(const kl_train_options *options, bool table, kl_error *err);
/* Fills the groups of a set of hyperparameters that has its architecture, target, traits and job. The options
 * have passed. */
void kl_optimizers_choose(const kl_train_options *options, kl_hyperparams *hyperparams);

#endif
