/* importance.h: what a saved model relies on. A column's importance is the rise in the loss when its cells
 * are shuffled among the records. */
#ifndef KL_MODELS_IMPORTANCE_H
#define KL_MODELS_IMPORTANCE_H

#include "models/batch_predictor.h"

typedef struct {
    uint32_t records; /* The most that are sampled. Wide records get fewer, to bound memory. */
    uint32_t values;  /* The most that are named for a column. */
} kl_explain_limits;

/* The caller owns *out, which docs/predicting.md describes. */
kl_code kl_explain(kl_batch_predictor *predictor, const kl_data_options *files, kl_explain_limits limits,
                   json_t **out, kl_error *err);

#endif
