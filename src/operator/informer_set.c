#include "operator/informer_set.h"

#include <poll.h>

kl_code kl_informer_set_open(kl_informer_set *set, kl_kube *kube, const kl_kube_target *targets, size_t count,
                             const kl_log *log, kl_error *err) {
    for (*set = (kl_informer_set){.log = log}; set->count < count; set->count++)
        if (kl_informer_open(kube, &targets[set->count], &set->informers[set->count], err)) return err->code;
    return KL_OK;
}

void kl_informer_set_close(kl_informer_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        kl_informer_close(set->informers[i]);
        json_decref(set->items[i]);
    }
    set->count = 0;
}

bool kl_informer_set_refresh(kl_informer_set *set, int wait_ms) {
    struct pollfd fds[KL_INFORMER_SET_MOST] = {0};
    for (size_t i = 0; i < set->count; i++)
        fds[i] = (struct pollfd){kl_informer_fd(set->informers[i]), POLLIN, 0};
    poll(fds, set->count, wait_ms);
    bool whole = true;
    for (size_t i = 0; i < set->count; i++) {
        if (set->items[i] && !fds[i].revents) continue;
        kl_error err;
        json_decref(set->items[i]);
        kl_code rc = kl_informer_read(set->informers[i], &set->items[i], &err);
        whole &= !rc;
        if (!rc || rc == KL_EAGAIN || set->complained) continue;
        kl_logf(set->log, "%s; still trying", err.text);
        set->complained = true;
    }
    if (whole && set->complained) kl_logf(set->log, "the API server answers again");
    set->complained &= !whole;
    return whole;
}
