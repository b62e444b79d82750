/* model_operands.h: the DIR and DATA... of the commands that run a saved model over files. */
#ifndef KL_CLI_MODEL_OPERANDS_H
#define KL_CLI_MODEL_OPERANDS_H

#include "cli/common.h"
#include "models/batch_predictor.h"

/* Opens the model, and lends `files` the paths. The caller closes the predictor, also after a failure. */
kl_code kl_cli_open_model(const kl_help *help, const kl_strings *operands, kl_batch_predictor *predictor,
                          kl_data_options *files, kl_error *err);

#endif
