#include "cli/role_flags.h"

#include "base/clock.h"
#include "cli/common.h"
#include "operator/pod_templates.h"

enum { LINGER_MS = 30000, LOOK_MS = 50 };

kl_code kl_policy_settle(kl_policy *policy, const char *strategy, kl_error *err) {
    if (kl_strategy_read(strategy, &policy->strategy, err)) return err->code;
    if (!policy->replicas) policy->replicas = 1;
    bool needs_servers = kl_strategy_uses(&policy->strategy, NULL, false);
    policy->pins_servers = policy->servers;
    if (!policy->servers && needs_servers) policy->servers = KL_MAX(policy->replicas, policy->usual_servers);
    if (!policy->timeout_ms) policy->timeout_ms = KL_DEFAULT_TIMEOUT_MS;
    if (policy->servers >= policy->replicas || !needs_servers) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "--replicas %u needs as many servers: raise --servers, or leave it out",
                   policy->replicas);
}

kl_code kl_role_parse_flags(const kl_flag_group *group, const kl_strings *words, kl_error *err) {
    kl_arguments arguments = {0};
    kl_code rc = kl_flags_parse(group, 1, (int)words->count, words->at, &arguments, err);
    if (!rc && (arguments.help || arguments.operands.count))
        rc = kl_fail(err, KL_EINVAL, 0, "'%s' is not expected: write each flag as --name=value",
                     arguments.help ? "--help" : arguments.operands.at[0]);
    kl_strings_free(&arguments.operands);
    return rc;
}

int kl_role_exit_status(const volatile sig_atomic_t *stop) {
    if (*stop) return 128 + *stop;
    uint64_t until_ms = kl_environment(KL_LINGER_VARIABLE) ? kl_now_ms() + LINGER_MS : 0;
    while (!*stop && kl_now_ms() < until_ms) kl_sleep_ms(LOOK_MS);
    return KL_EXIT_DONE;
}
