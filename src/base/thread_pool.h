/* thread_pool.h: threads that help their owner through a list of independent items. One owner at a time. */
#ifndef KL_BASE_THREAD_POOL_H
#define KL_BASE_THREAD_POOL_H

#include <stdint.h>

enum { KL_MAX_THREADS = 8 }; /* beyond these, memory is what limits */

typedef struct kl_thread_pool kl_thread_pool;
/* `thread_index` is below KL_MAX_THREADS, and no two calls have the same at once. */
typedef void kl_thread_pool_task(void *context, uint32_t item, uint32_t thread_index);

/* `count` includes the owner. Threads start when they are first needed. NULL if out of memory. */
kl_thread_pool *kl_thread_pool_new(uint32_t count);
void kl_thread_pool_free(kl_thread_pool *thread_pool); /* accepts NULL */
/* Does each item once, and returns when all are done. `bytes` is about how much they read in all: for little,
 * or with NULL hands, the owner does them alone. It never waits for a helper to get a core. All round as the
 * owner does. */
void kl_thread_pool_for(kl_thread_pool *thread_pool, uint32_t items, uint64_t bytes,
                        kl_thread_pool_task *work, void *context);

#endif
