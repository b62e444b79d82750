/* optimizer_defaults.h: chooses a built-in model's optimizers and their settings, where the user has not. */
#ifndef KL_MODELS_OPTIMIZER_DEFAULTS_H
#define KL_MODELS_OPTIMIZER_DEFAULTS_H

#include "kilter/client.h"
#include "models/architecture.h"
#include "models/train_options.h"

/* The optimizer groups. Only a model with an embedding table declares the third, and only such a DeepFM the
 * last, which has its linear weights. */
enum { KL_GROUP_WEIGHTS, KL_GROUP_BIASES, KL_GROUP_TABLE, KL_GROUP_LINEAR, KL_GROUPS };

/* The properties of the training data on which defaults depend. */
typedef struct {
    bool classify;
    double features; /* The mean number of features in a record, and at least 1. */
    double fields;   /* How many keys of full weight a record has, which in libsvm is all its entries. */
    double keys_per_record; /* Distinct features divided by records. The higher, the easier to overfit. */
    double noise;           /* The typical size of an output's gradient, relative to that of the log loss. */
} kl_traits;

/* KL_EINVAL for a flag that no optimizer in use would read, or whose value one of them refuses. */
kl_code kl_optimizers_check(const kl_train_options *options, bool table, kl_error *err);
/* Fills `groups`. The options must have passed kl_optimizers_check. */
void kl_optimizers_choose(const kl_train_options *options, const kl_architecture *arch, const kl_job *job,
                          kl_traits traits, kl_optimizer groups[KL_GROUPS]);
/* Changes the groups as the given flags say. */
void kl_optimizers_apply_flags(const kl_train_options *options, kl_optimizer groups[KL_GROUPS]);

#endif
