#include "net/http_deadlines.h"

#include <sys/socket.h>

#include "base/clock.h"
#include "base/util.h"

enum { CHECK_MS = 100, PHASE_BITS = 2 };

static bool is_late(const kl_http_deadlines *d, const kl_http_timer *timer, uint64_t now_ms) {
    uint64_t state = timer->state, since_ms = state >> PHASE_BITS;
    kl_http_phase phase = state & ((1U << PHASE_BITS) - 1);
    uint64_t limit_ms = phase == KL_HTTP_IDLE ? KL_HTTP_IDLE_MS : d->transfer_ms;
    if (d->count >= d->crowd || (d->draining && phase == KL_HTTP_IDLE))
        limit_ms = KL_MIN(limit_ms, KL_HTTP_HURRIED_MS);
    return phase != KL_HTTP_HANDLING && now_ms > since_ms + limit_ms;
}

static void *watch(void *context) {
    kl_http_deadlines *d = context;
    while (kl_thread_rest(&d->thread, CHECK_MS)) {
        pthread_mutex_lock(&d->lock);
        uint64_t now_ms = kl_now_ms();
        for (const kl_http_timer *timer = d->first; timer; timer = timer->next)
            if (is_late(d, timer, now_ms)) shutdown(timer->fd, SHUT_RDWR);
        pthread_mutex_unlock(&d->lock);
    }
    return NULL;
}

kl_code kl_http_deadlines_start(kl_http_deadlines *d, kl_error *err) {
    pthread_mutex_init(&d->lock, NULL);
    return kl_thread_start(&d->thread, watch, d, err);
}

void kl_http_deadlines_stop(kl_http_deadlines *d) { kl_thread_join(&d->thread); }

void kl_http_timer_enter(kl_http_timer *timer, kl_http_phase phase) {
    timer->state = kl_now_ms() << PHASE_BITS | phase;
}

void kl_http_timer_add(kl_http_deadlines *d, kl_http_timer *timer, int fd) {
    timer->fd = fd;
    kl_http_timer_enter(timer, KL_HTTP_TRANSFERRING);
    pthread_mutex_lock(&d->lock);
    timer->previous = NULL;
    if ((timer->next = d->first)) timer->next->previous = timer;
    d->first = timer;
    d->count++;
    pthread_mutex_unlock(&d->lock);
}

void kl_http_timer_remove(kl_http_deadlines *d, kl_http_timer *timer) {
    pthread_mutex_lock(&d->lock);
    *(timer->previous ? &timer->previous->next : &d->first) = timer->next;
    if (timer->next) timer->next->previous = timer->previous;
    d->count--;
    pthread_mutex_unlock(&d->lock);
}
