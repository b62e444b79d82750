/* parent_options.h: --from for the built-in models: finds the parent, and reads its settings. */
#ifndef KL_MODELS_PARENT_OPTIONS_H
#define KL_MODELS_PARENT_OPTIONS_H

#include "kilter/optimizer.h"
#include "models/train_options.h"

/* Finds the parent that --from or $KILTER_FROM names, as kl_parent_choose does for the job in `folder`, and
 * gives the options that were left out the parent's values. KL_EINVAL if those given ask for another
 * architecture. Call it before the options are checked. */
kl_code kl_parent_options_find(kl_train_options *options, const char *folder, bool thorough, kl_error *err);

/* These borrow from options->parent, and find nothing if there is none. A model file has only the sections
 * "tensors", "tables" and "metadata" of a spec, and so no optimizers. */
const char *kl_parent_path(const kl_train_options *options);
json_t *kl_parent_section(const kl_train_options *options, const char *name);
const char *kl_parent_metadata(const kl_train_options *options, const char *name);
bool kl_parent_has_tensor(const kl_train_options *options, const char *tensor);
bool kl_parent_optimizer(const kl_train_options *options, uint32_t group, kl_optimizer *out);

#endif
