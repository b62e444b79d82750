#include "net/resolver.h"

#include <stdio.h>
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
    int problem;
    struct addrinfo *found;
};

static atomic_int thread_count;

static void resolve(kl_resolver *lookup, int flags) {
    char port[8];
    snprintf(port, sizeof port, "%d", lookup->address.port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    lookup->problem = getaddrinfo(lookup->address.host, port, &hints, &lookup->found);
    if (lookup->problem) lookup->found = NULL;
}

static void release(kl_resolver *lookup) {
    if (lookup->found) freeaddrinfo(lookup->found);
    pthread_mutex_destroy(&lookup->mutex);
    free(lookup);
}

static void *run(void *context) {
    kl_resolver *lookup = context;
    resolve(lookup, 0);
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
    resolve(lookup, AI_NUMERICHOST);
    if (lookup->problem) {
        if (thread_count++ < MOST_THREADS && !kl_thread_start(&lookup->thread, run, lookup, &(kl_error){0})) {
            pthread_detach(lookup->thread.handle);
            return lookup;
        }
        thread_count--;
        lookup->problem = EAI_AGAIN;
    }
    lookup->done = true;
    return lookup;
}

bool kl_resolver_is_done(const kl_resolver *lookup) { return lookup->done; }

const struct addrinfo *kl_resolver_result(const kl_resolver *lookup, kl_error *err) {
    if (lookup->problem)
        kl_error_set(err, KL_EUNAVAILABLE, 0, "resolve %s: %s", lookup->address.host,
                     gai_strerror(lookup->problem));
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
