/* train_flags.h: the flags of the built-in models, which `train` and `worker` share. */
#ifndef KL_CLI_TRAIN_FLAGS_H
#define KL_CLI_TRAIN_FLAGS_H

#include "base/flags.h"
#include "models/train_options.h"

enum { KL_TRAIN_FLAG_GROUPS = 7 };

/* Fills groups whose target is `options`, which starts as kl_train_options_empty. `echo` may be NULL. */
void kl_train_flag_groups(kl_train_options *options, kl_strings *echo,
                          kl_flag_group groups[KL_TRAIN_FLAG_GROUPS]);

#endif
