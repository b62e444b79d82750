#include "launch/env_settings.h"

#include <stdlib.h>

#include "base/fs.h"
#include "base/system_info.h"

kl_code kl_variables_require(const char *const *names, kl_error *err) {
    kl_path missing = {""};
    for (; *names; names++)
        if (!kl_environment(*names))
            missing = kl_path_of("%s%s%s", missing.text, *missing.text ? ", " : "", *names);
    return *missing.text ? kl_fail(err, KL_EINVAL, 0, "%s must be set in the environment", missing.text)
                         : KL_OK;
}

kl_code kl_variable_number(const char *name, uint32_t min, uint32_t max, uint32_t *value, kl_error *err) {
    const char *text = kl_environment(name);
    if (!text) return KL_OK;
    char *end;
    long long number = strtoll(text, &end, 10);
    if (*end || number < min || number > max)
        return kl_fail(err, KL_EINVAL, 0, "%s is '%s': it must be a whole number from %u to %u", name, text,
                       min, max);
    *value = (uint32_t)number;
    return KL_OK;
}

const char *kl_variable_or(const char *name, const char *otherwise) {
    const char *text = kl_environment(name);
    return text ? text : otherwise;
}
