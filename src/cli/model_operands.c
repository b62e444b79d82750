#include "cli/model_operands.h"

#include "cli/k8s_job.h"

kl_code kl_cli_open_model(const kl_help *help, const kl_strings *operands, kl_batch_predictor *predictor,
                          kl_data_options *files, kl_error *err) {
    *predictor = (kl_batch_predictor){0};
    if (operands->count < 2)
        return kl_fail(err, KL_EINVAL, 0, "name a finished job and the data: %s", help->usage);
    files->paths = (const char *const *)operands->at + 1;
    files->path_count = operands->count - 1;
    if (kl_cli_need_folder(operands->at[0], err)) return kl_error_code(err);
    return kl_batch_predictor_open(predictor, operands->at[0], err);
}
