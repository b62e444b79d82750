/* hyperparams.h: everything that decides a job's result: the user's options, and defaults for the rest.
 *
 * A pure function of the options and the training data's statistics, with no libm beyond sqrt, so that every
 * worker arrives at the same. docs/models.md explains the defaults. */
#ifndef KL_MODELS_HYPERPARAMS_H
#define KL_MODELS_HYPERPARAMS_H

#include "data/schema/features.h"
#include "kilter/client.h"
#include "models/loss.h"
#include "models/optimizer_defaults.h"
#include "models/validation.h"

typedef struct {
    kl_traits traits;
    kl_architecture arch;
    kl_loss objective;
    kl_validation_scheme validation;
    kl_job job;
    kl_optimizer groups[KL_GROUPS];
    uint32_t group_count;  /* The job declares this many of them. */
    kl_table_config table; /* It is used only if the model has sparse fields. */
    float factor_scale;    /* The range of the numeric features' initial factors. */
    double embedding_l2;
    uint32_t threads;
} kl_hyperparams;

/* KL_EINVAL, naming the flag, for options that no data could make right. */
kl_code kl_hyperparams_check(const kl_train_options *options, kl_error *err);
/* The options must have passed the check. KL_EINVAL for data that the model cannot learn from, and for a flag
 * that it would ignore. It extends `features`, which are empty or a parent model's, to these columns. */
kl_code kl_hyperparams_make(const kl_train_options *options, const kl_columns *columns, kl_features *features,
                            kl_hyperparams *out, kl_error *err);
/* Tells `log` what will be trained, and how. */
void kl_hyperparams_report(const kl_hyperparams *params, const kl_train_options *options,
                           const kl_columns *columns, const kl_log *log);

/* Returns a group's settings with its rate times `factor`. */
kl_optimizer kl_hyperparams_scaled(const kl_hyperparams *params, uint32_t group, double factor);

#endif
