#include "base/thread_pool.h"

#include <fenv.h>
#include <sched.h>
#include <stdlib.h>

#include "base/thread.h"
#include "base/util.h"

enum {
    BYTES_PER_THREAD = 256 << 10, /* less takes no longer than waking a thread */
    SPINS = 2000,                 /* for a helper's last item, before sleeping */
};

typedef struct {
    kl_thread thread;
    kl_thread_pool *thread_pool;
} helper;

struct kl_thread_pool {
    uint32_t count, started;
    helper helpers[KL_MAX_THREADS - 1];
    sem_t finished;

    /* Whoever takes an item may read the rest, which stays until that item is done. */
    _Atomic uint64_t untaken; /* the first of them in the low half, and their end in the high */
    _Atomic uint32_t undone;
    kl_thread_pool_task *work;
    void *context;
    fenv_t arithmetic; /* the owner's, who may have changed it since a helper began */
};

static bool take(kl_thread_pool *thread_pool, bool last, uint32_t *item) {
    for (uint64_t range = thread_pool->untaken; (uint32_t)range < range >> 32;) {
        *item = last ? (uint32_t)(range >> 32) - 1 : (uint32_t)range;
        if (atomic_compare_exchange_weak(&thread_pool->untaken, &range,
                                         last ? range - (1ULL << 32) : range + 1))
            return true;
    }
    return false;
}

/* Odd cores take from the back, so that an item tends to stay in one cache whichever thread runs there. */
static void work_through(kl_thread_pool *thread_pool, uint32_t thread_index) {
    for (uint32_t item; take(thread_pool, sched_getcpu() & 1, &item);) {
        if (thread_index) fesetenv(&thread_pool->arithmetic);
        thread_pool->work(thread_pool->context, item, thread_index);
        if (!--thread_pool->undone) sem_post(&thread_pool->finished);
    }
}

static void *help(void *context) {
    helper *self = context;
    while (!self->thread.stopping) {
        work_through(self->thread_pool, (uint32_t)(self - self->thread_pool->helpers) + 1);
        sem_wait(&self->thread.wake);
    }
    return NULL;
}

kl_thread_pool *kl_thread_pool_new(uint32_t count) {
    kl_thread_pool *thread_pool = calloc(1, sizeof *thread_pool);
    if (!thread_pool) return NULL;
    thread_pool->count = KL_MIN(KL_MAX(count, 1), KL_MAX_THREADS);
    sem_init(&thread_pool->finished, 0, 0);
    return thread_pool;
}

void kl_thread_pool_free(kl_thread_pool *thread_pool) {
    if (!thread_pool) return;
    for (uint32_t i = 0; i < thread_pool->started; i++) kl_thread_join(&thread_pool->helpers[i].thread);
    sem_destroy(&thread_pool->finished);
    free(thread_pool);
}

static void call_helper(kl_thread_pool *thread_pool, uint32_t index) {
    helper *called = &thread_pool->helpers[index];
    if (index < thread_pool->started) {
        sem_post(&called->thread.wake);
        return;
    }
    called->thread_pool = thread_pool;
    if (kl_thread_start(&called->thread, help, called, &(kl_error){0}))
        thread_pool->count = index + 1;
    else
        thread_pool->started++;
}

void kl_thread_pool_for(kl_thread_pool *thread_pool, uint32_t items, uint64_t bytes,
                        kl_thread_pool_task *work, void *context) {
    uint64_t wanted = KL_MIN(bytes / BYTES_PER_THREAD, items);
    if (!thread_pool || thread_pool->count == 1 || wanted < 2) {
        for (uint32_t item = 0; item < items; item++) work(context, item, 0);
        return;
    }
    thread_pool->work = work;
    thread_pool->context = context;
    fegetenv(&thread_pool->arithmetic);
    thread_pool->undone = items;
    thread_pool->untaken = (uint64_t)items << 32;
    for (uint32_t i = 0; i + 1 < KL_MIN(wanted, thread_pool->count); i++) call_helper(thread_pool, i);
    work_through(thread_pool, 0);
    for (int spin = 0; thread_pool->undone && spin < SPINS; spin++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    while (sem_wait(&thread_pool->finished)) continue; /* a signal came */
}
