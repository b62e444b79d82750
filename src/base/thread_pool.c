#include "base/thread_pool.h"

#include <fenv.h>
#include <sched.h>
#include <stdlib.h>

#include "base/thread.h"
#include "base/util.h"

enum {
    BYTES_PER_THREAD = 256 << 10, /* Less work than this takes no longer than waking a thread. */
    SPINS = 2000,                 /* The caller spins this long for the last item, then sleeps. */
};

typedef struct {
    kl_thread thread;
    kl_thread_pool *pool;
} helper;

struct kl_thread_pool {
    uint32_t count, started;
    helper helpers[KL_MAX_THREADS - 1];
    sem_t finished;

    /* The current loop. A thread that has taken an item may read these fields, because the caller cannot
     * return and change them before that item is done. */
    _Atomic uint64_t untaken; /* The low half is the first untaken item, and the high half is their end. */
    _Atomic uint32_t unfinished;
    kl_thread_pool_task *task;
    void *context;
    fenv_t float_env; /* The caller may have changed its rounding mode since a helper started. */
};

static bool take(kl_thread_pool *pool, bool last, uint32_t *item) {
    for (uint64_t range = pool->untaken; (uint32_t)range < range >> 32;) {
        *item = last ? (uint32_t)(range >> 32) - 1 : (uint32_t)range;
        if (atomic_compare_exchange_weak(&pool->untaken, &range, last ? range - (1ULL << 32) : range + 1))
            return true;
    }
    return false;
}

/* Odd cores take from the back, so that an item tends to stay in one cache whichever thread runs there. */
static void run_items(kl_thread_pool *pool, uint32_t thread_index) {
    for (uint32_t item; take(pool, sched_getcpu() & 1, &item);) {
        if (thread_index) fesetenv(&pool->float_env);
        pool->task(pool->context, item, thread_index);
        if (!--pool->unfinished) sem_post(&pool->finished);
    }
}

static void *run_helper(void *context) {
    helper *self = context;
    while (!self->thread.stopping) {
        run_items(self->pool, (uint32_t)(self - self->pool->helpers) + 1);
        sem_wait(&self->thread.wake);
    }
    return NULL;
}

kl_thread_pool *kl_thread_pool_new(uint32_t threads) {
    kl_thread_pool *pool = calloc(1, sizeof *pool);
    if (!pool) return NULL;
    pool->count = KL_MIN(KL_MAX(threads, 1), KL_MAX_THREADS);
    sem_init(&pool->finished, 0, 0);
    return pool;
}

void kl_thread_pool_free(kl_thread_pool *pool) {
    if (!pool) return;
    for (uint32_t i = 0; i < pool->started; i++) kl_thread_join(&pool->helpers[i].thread);
    sem_destroy(&pool->finished);
    free(pool);
}

static void wake_helper(kl_thread_pool *pool, uint32_t index) {
    helper *woken = &pool->helpers[index];
    if (index < pool->started) {
        sem_post(&woken->thread.wake);
        return;
    }
    woken->pool = pool;
    if (kl_thread_start(&woken->thread, run_helper, woken, &(kl_error){0}))
        pool->count = index + 1;
    else
        pool->started++;
}

void kl_thread_pool_for(kl_thread_pool *pool, uint32_t items, uint64_t bytes, kl_thread_pool_task *task,
                        void *context) {
    uint64_t wanted = KL_MIN(bytes / BYTES_PER_THREAD, items);
    if (!pool || pool->count == 1 || wanted < 2) {
        for (uint32_t item = 0; item < items; item++) task(context, item, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    fegetenv(&pool->float_env);
    pool->unfinished = items;
    pool->untaken = (uint64_t)items << 32;
    for (uint32_t i = 0; i + 1 < KL_MIN(wanted, pool->count); i++) wake_helper(pool, i);
    run_items(pool, 0);
    for (int spin = 0; pool->unfinished && spin < SPINS; spin++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    while (sem_wait(&pool->finished)) continue; /* A signal interrupted the wait. */
}

typedef struct {
    kl_thread_pool_fallible_task *task;
    void *context;
    pthread_mutex_t mutex;        /* It keeps `failed_item` and `*err` in agreement. */
    _Atomic uint32_t failed_item; /* The lowest so far, or the number of items while none has failed. */
    kl_error *err;
} fallible_loop;

static void try_item(void *context, uint32_t item, uint32_t thread_index) {
    fallible_loop *loop = context;
    kl_error err;
    if (item > loop->failed_item || !loop->task(loop->context, item, thread_index, &err)) return;
    pthread_mutex_lock(&loop->mutex);
    if (item < loop->failed_item) {
        loop->failed_item = item;
        *loop->err = err;
    }
    pthread_mutex_unlock(&loop->mutex);
}

kl_code kl_thread_pool_try(kl_thread_pool *pool, uint32_t items, uint64_t bytes,
                           kl_thread_pool_fallible_task *task, void *context, kl_error *err) {
    fallible_loop loop = {task, context, PTHREAD_MUTEX_INITIALIZER, .failed_item = items, .err = err};
    kl_thread_pool_for(pool, items, bytes, try_item, &loop);
    pthread_mutex_destroy(&loop.mutex);
    return loop.failed_item < items ? kl_error_code(err) : KL_OK;
}
