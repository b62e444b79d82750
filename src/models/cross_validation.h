/* cross_validation.h: chooses the number of epochs for data too small to spare any records.
 *
 * Before the job starts, this process trains a model for each fold, on the records outside that fold. They
 * advance together, in rounds of growing length, until their loss on the folds stops falling. If even the
 * first round learns more noise than signal, it is tried again at lower rates. */
#ifndef KL_MODELS_CROSS_VALIDATION_H
#define KL_MODELS_CROSS_VALIDATION_H

#include <jansson.h>

#include "data/dataset/dataset.h"
#include "models/learner.h"

/* Gives an object, which the caller owns: "epochs", which is at most the job's; "stopped_early", unless the
 * loss was still falling there; "rate", a factor on the learning rates; and the folds' figures as "valid".
 *
 * It depends on the records and the settings alone. It is kept in the job's `folder`, and the first to be
 * kept stands, so that all workers agree on it even where their CPUs differ. */
kl_code kl_cross_validate(const kl_learner *like, kl_data *data, const char *folder, const kl_log *log,
                          json_t **out, kl_error *err);

#endif
