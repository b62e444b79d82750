#include "net/resolver.h"

#include <stdlib.h>

#include "base/thread.h"

enum { MOST_THREADS = 256 }; /* A silent name server can tie up only this many. */

struct kl_resolver {
    kl_address address;
    kl_thread thread;
    /* The mutex guards `wake`, which is NULL once the lookup is closed, and the setting of `done`. */
    pthread_mutex_t mutex;
    void (*wake)(void *);
    void *context;
    atomic_bool done;
    struct addrinfo *found;
    kl_error failure; /* If nothing was found, this says why. */
};

static atomic_int thread_count;

static void release(kl_resolver *lookup) {
    if (lookup->found) freeaddrinfo(lookup->found);
    pthread_mutex_destroy(&lookup->mutex);
    free(lookup);
}

static void *run(void *context) {
    kl_resolver *lookup = context;
    (void)kl_address_resolve_all(&lookup->address, 0, &lookup->found, &lookup->failure);
    thread_count--;
    pthread_mutex_lock(&lookup->mutex);
    bool closed = !lookup->wake;
    lookup->done = true;
    if (!closed) lookup->wake(lookup->context);
    pthread_mutex_unlock(&lookup->mutex);
    if (closed) release(lookup);
    return NULL;
}

kl_resolver *kl_resolver_begin(const kl_address *address, void (*wake)(void *), void *context) {
    kl_resolver *lookup = malloc(sizeof *lookup);
    if (!lookup) return NULL;
    *lookup = (kl_resolver){.address = *address, .wake = wake, .context = context};
    pthread_mutex_init(&lookup->mutex, NULL);
    if (kl_address_resolve_all(address, AI_NUMERICHOST, &lookup->found, &lookup->failure)) {
        if (thread_count++ < MOST_THREADS && !kl_thread_start(&lookup->thread, run, lookup, &(kl_error){0})) {
            pthread_detach(lookup->thread.handle);
            return lookup;
        }
        thread_count--;
        kl_error_set(&lookup->failure, KL_EUNAVAILABLE, 0, "resolve %s: %s", address->host,
                     gai_strerror(EAI_AGAIN));
    }
    lookup->done = true;
    return lookup;
}

bool kl_resolver_is_done(const kl_resolver *lookup) { return lookup->done; }

const struct addrinfo *kl_resolver_result(const kl_resolver *lookup, kl_error *err) {
    if (!lookup->found) *err = lookup->failure;
    return lookup->found;
}

void kl_resolver_close(kl_resolver *lookup) {
    if (!lookup) return;
    pthread_mutex_lock(&lookup->mutex);
    bool done = lookup->done;
    lookup->wake = NULL;
    pthread_mutex_unlock(&lookup->mutex);
    if (done) release(lookup);
}
