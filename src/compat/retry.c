#include "compat/retry.h"

#include "base/clock.h"
#include "base/util.h"

enum { OUTAGE_PAUSE_MS = 100, LEAST_QUIET_MS = 1000 };

kl_code kl_retry(kl_retry_policy policy, kl_code (*step)(void *, kl_error *), void *context, kl_error *err) {
    uint64_t since_ms = kl_now_ms();
    for (kl_code rc, before = KL_OK; !*policy.stop; before = rc) {
        rc = step(context, err);
        if (rc != KL_EAGAIN && rc != KL_EUNAVAILABLE) return rc;
        if (rc == KL_EAGAIN) {
            if (before != rc) kl_logf(policy.standby_log, "%s", err->text);
            since_ms = kl_now_ms();
        } else if (kl_now_ms() - since_ms >= policy.quiet_ms) {
            kl_logf(policy.outage_log, "%s; still trying", err->text);
            policy.quiet_ms = 2 * KL_MAX(kl_now_ms() - since_ms, LEAST_QUIET_MS);
        }
        kl_sleep_ms(rc == KL_EAGAIN ? policy.standby_pause_ms : OUTAGE_PAUSE_MS);
    }
    return KL_OK;
}
