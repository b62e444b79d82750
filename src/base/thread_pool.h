/* thread_pool.h: a parallel loop over independent items. The calling thread works too, and the pool's
 * helper threads join in. Only one thread at a time may call into a pool. */
#ifndef KL_BASE_THREAD_POOL_H
#define KL_BASE_THREAD_POOL_H

#include <stdint.h>

#include "base/error.h"

enum { KL_MAX_THREADS = 8 }; /* With more threads than this, memory bandwidth is the limit. */

typedef struct kl_thread_pool kl_thread_pool;

/* `thread_index` is below KL_MAX_THREADS, and concurrent calls never share one, so a task can use it to
 * choose its scratch memory. */
typedef void kl_thread_pool_task(void *context, uint32_t item, uint32_t thread_index);
typedef kl_code kl_thread_pool_fallible_task(void *context, uint32_t item, uint32_t thread_index,
                                             kl_error *err);

/* `threads` includes the caller. Helpers start when they are first needed. Returns NULL if out of memory. */
kl_thread_pool *kl_thread_pool_new(uint32_t threads);
void kl_thread_pool_free(kl_thread_pool *pool); /* accepts NULL */

/* Runs the task once for each item, and returns when all are done. `bytes` estimates how much memory the
 * items read in all. If that is little, or `pool` is NULL, the caller runs them alone. The caller never waits
 * for a helper to be given a core, and the helpers use the caller's floating-point rounding mode. */
void kl_thread_pool_for(kl_thread_pool *pool, uint32_t items, uint64_t bytes, kl_thread_pool_task *task,
                        void *context);
/* The same loop for a task that can fail. Once an item has failed, no later item is started, though some may
 * have run already. Every earlier item still runs, so the error returned is that of the lowest failing item,
 * whatever the number of threads. */
kl_code kl_thread_pool_try(kl_thread_pool *pool, uint32_t items, uint64_t bytes,
                           kl_thread_pool_fallible_task *task, void *context, kl_error *err);

#endif
