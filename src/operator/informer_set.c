#include "operator/informer_set.h"

#include <poll.h>

kl_code kl_informer_set_open(kl_informer_set *view, kl_kube *kube, const kl_kube_target *targets,
                             size_t count, const kl_log *log, kl_error *err) {
    for (*view = (kl_informer_set){.log = log}; view->count < count; view->count++)
        if (kl_informer_open(kube, &targets[view->count], &view->informers[view->count], err))
            return err->code;
    return KL_OK;
}

void kl_informer_set_close(kl_informer_set *view) {
    for (size_t i = 0; i < view->count; i++) {
        kl_informer_close(view->informers[i]);
        json_decref(view->items[i]);
    }
    view->count = 0;
}

bool kl_informer_set_refresh(kl_informer_set *view, int wait_ms) {
    struct pollfd news[KL_INFORMER_SET_MOST] = {0};
    for (size_t i = 0; i < view->count; i++)
        news[i] = (struct pollfd){kl_informer_fd(view->informers[i]), POLLIN, 0};
    poll(news, view->count, wait_ms);
    bool whole = true;
    for (size_t i = 0; i < view->count; i++) {
        if (view->items[i] && !news[i].revents) continue;
        kl_error err;
        json_decref(view->items[i]);
        kl_code rc = kl_informer_read(view->informers[i], &view->items[i], &err);
        whole &= !rc;
        if (!rc || rc == KL_EAGAIN || view->complained) continue;
        kl_logf(view->log, "%s; still trying", err.text);
        view->complained = true;
    }
    if (whole && view->complained) kl_logf(view->log, "the API server answers again");
    view->complained &= !whole;
    return whole;
}
