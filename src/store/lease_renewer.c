#include "store/lease_renewer.h"

#include "base/clock.h"

static kl_code renew(kl_renewer *self, kl_error *err) {
    uint64_t began_ms = kl_now_ms();
    kl_code rc = kl_store_renew(self->store, self->lease, err);
    return rc && rc != KL_ENOTFOUND ? rc : self->check_keys(self->context, rc ? 0 : began_ms, err);
}

static void *run(void *context) {
    kl_renewer *self = context;
    bool failing = false;
    for (kl_code rc = KL_OK;
         !self->lost && kl_thread_rest(&self->thread, rc ? self->retry_ms : self->period_ms);) {
        kl_error err;
        rc = renew(self, &err);
        if (rc == KL_ECONFLICT || self->thread.stopping) continue;
        if (rc && !failing) kl_logf(&self->log, "%s: %s", self->outage_note, err.text);
        if (!rc && failing) kl_logf(&self->log, "the store answers again");
        failing = rc;
    }
    return NULL;
}

kl_code kl_renewer_start(kl_renewer *renewer, kl_error *err) {
    return kl_thread_start(&renewer->thread, run, renewer, err);
}

void kl_renewer_close(kl_renewer *renewer) {
    kl_thread_tell_to_stop(&renewer->thread);
    if (renewer->store) kl_store_interrupt(renewer->store);
    kl_thread_join(&renewer->thread);
    kl_store_close(renewer->store);
}
