#include "base/future.h"

static void *run(void *argument) {
    kl_future *future = argument;
    future->code = future->call(future->context, &future->err);
    future->running = false;
    return NULL;
}

void kl_future_start(kl_future *future, kl_future_call *call, void *context) {
    *future = (kl_future){.call = call, .context = context, .running = true};
    if (kl_thread_start(&future->thread, run, future, &(kl_error){0})) run(future);
}

kl_code kl_future_wait(kl_future *future, kl_error *err) {
    kl_thread_join(&future->thread);
    if (future->code && err) *err = future->err;
    return future->code;
}
