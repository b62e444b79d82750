/* future.h: a call that runs on a thread of its own while the caller goes on. It is for calls that mostly
 * wait, as requests to a bucket do. */
#ifndef KL_BASE_FUTURE_H
#define KL_BASE_FUTURE_H

#include "base/thread.h"

typedef kl_code kl_future_call(void *context, kl_error *err);

/* A zeroed future has succeeded. One that has been started must be waited for before it is moved, freed or
 * started again. */
typedef struct {
    kl_future_call *call;
    void *context;
    kl_thread thread;
    atomic_bool running;
    kl_code code;
    kl_error err;
} kl_future;

/* If no thread can be started, it makes the call itself. */
void kl_future_start(kl_future *future, kl_future_call *call, void *context);
static inline bool kl_future_is_done(const kl_future *future) { return !future->running; }
/* Returns the call's result, however often it is asked. `err` may be NULL. */
kl_code kl_future_wait(kl_future *future, kl_error *err);

#endif
