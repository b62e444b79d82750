/* role_checks.h: refuses training data whose label or weights are probably not what the user means, since the
 * model would look fine and be wrong. Each refusal names a flag that settles the doubt. */
#ifndef KL_MODELS_ROLE_CHECKS_H
#define KL_MODELS_ROLE_CHECKS_H

#include "data/schema/columns.h"
#include "models/train_options.h"

/* `files` are the options by which the columns were found. It reads them again only to word an error. */
kl_code kl_roles_check(const kl_train_options *options, const kl_data_options *files,
                       const kl_columns *columns, kl_error *err);

#endif
