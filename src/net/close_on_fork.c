#include "net/close_on_fork.h"

#include <pthread.h>
#include <unistd.h>

#include "base/util.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static KL_LIST(int) guarded;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void in_child(void) {
    for (size_t i = 0; i < guarded.count; i++) close(guarded.at[i]);
    guarded.count = 0;
    unlock();
}

static void install(void) { pthread_atfork(lock, unlock, in_child); }

void kl_forking_guard(int fd) {
    pthread_once(&once, install);
    lock();
    /* A failure only delays the news of our death, since the heartbeats still stop. */
    (void)kl_list_push(&guarded, fd);
    unlock();
}

void kl_forking_release(int fd) {
    lock();
    for (size_t i = 0; i < guarded.count; i++) {
        if (guarded.at[i] != fd) continue;
        guarded.at[i] = guarded.at[--guarded.count];
        break;
    }
    unlock();
}
