/* warm_start.h: how a built-in model takes its parent's features, rates and weights, also if it has more
 * columns. With no parent, these functions change nothing of the model. */
#ifndef KL_MODELS_WARM_START_H
#define KL_MODELS_WARM_START_H

#include "models/hyperparams.h"
#include "models/network_tensors.h"
#include "models/parent_options.h"

/* The parent's columns, and how many numbers and fields its network has. They come first in the child's. */
typedef struct {
    kl_columns columns;
    uint32_t numbers, fields;
} kl_parent_inputs;

/* Fills the empty `features` with the parent's, for kl_hyperparams_make to extend. The caller frees them and
 * inputs->columns, also after a failure. */
kl_code kl_warm_start_features(const kl_train_options *options, kl_features *features,
                               kl_parent_inputs *inputs, kl_error *err);

/* Replaces the defaults that depend on the data by the parent's settings, so that a day's data does not undo
 * what was chosen for all the days before it. */
void kl_warm_start_hyperparams(const kl_train_options *options, kl_hyperparams *params);
void kl_warm_start_report(const kl_train_options *options, const kl_hyperparams *params, const kl_log *log);
/* Returns how many of the `records` the parent held out, or 0 if its setting "data" is another. */
uint64_t kl_warm_start_parent_held(const kl_train_options *options, const char *data_setting,
                                   uint64_t records);
/* KL_EINVAL if the parent had the same data, and did not hold the same records out. */
kl_code kl_warm_start_check_held(const kl_train_options *options, const kl_hyperparams *params,
                                 const char *data_setting, kl_error *err);

/* Declares the parent on a client that has the network's tensors. The weights of new inputs start at 0, so
 * that they do not disturb the others. */
kl_code kl_warm_start_declare(const kl_train_options *options, const kl_parent_inputs *inputs,
                              kl_network *net, kl_client *client, kl_error *err);

#endif
