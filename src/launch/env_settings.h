/* env_settings.h: settings that come in the environment. Mistakes are KL_EINVAL, and name the variable. */
#ifndef KL_LAUNCH_ENV_SETTINGS_H
#define KL_LAUNCH_ENV_SETTINGS_H

#include <stdint.h>

#include "base/error.h"

/* `names` ends with NULL. The error names all of them that are unset or empty. */
kl_code kl_variables_require(const char *const *names, kl_error *err);
/* *value is left alone if the variable is unset or empty. */
kl_code kl_variable_number(const char *name, uint32_t min, uint32_t max, uint32_t *value, kl_error *err);
const char *kl_variable_or(const char *name, const char *otherwise);

#endif
