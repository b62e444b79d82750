/* evaluate_files.h: all that `kilter eval` measures of a saved model, in one pass over labelled files. */
#ifndef KL_MODELS_EVALUATE_FILES_H
#define KL_MODELS_EVALUATE_FILES_H

#include "models/batch_predictor.h"

/* `group` is a column, or NULL. The caller owns *out, which docs/predicting.md describes. */
kl_code kl_evaluate_files(kl_batch_predictor *predictor, const kl_data_options *files, const char *group,
                          json_t **out, kl_error *err);

#endif
