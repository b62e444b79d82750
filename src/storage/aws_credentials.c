#include "storage/aws_credentials.h"

#include <pthread.h>

#include "base/clock.h"
#include "storage/aws_credential_sources.h"

#define SECOND_US UINT64_C(1000000)
#define MARGIN_US (300 * SECOND_US)

/* Times are on the wall clock, which goes on while a machine sleeps, as expiry does. */
typedef struct {
    pthread_mutex_t mutex;
    kl_aws_credentials credentials;
    uint64_t fetched_us, due_us;
    kl_error failure; /* This is the outcome of the last fetch. */
} credential_cache;

static credential_cache cache = {.mutex = PTHREAD_MUTEX_INITIALIZER};

/* A thread that held the mutex does not exist in a forked child. */
static void forget(void) { cache = (credential_cache){.mutex = PTHREAD_MUTEX_INITIALIZER}; }
static void forget_at_fork(void) { pthread_atfork(NULL, NULL, forget); }

static void lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, forget_at_fork);
    pthread_mutex_lock(&cache.mutex);
}

/* Keys with no expiry are read again too, since something may be rewriting their file. */
static uint64_t time_to_keep_us(uint64_t expires_us, uint64_t now_us) {
    if (!expires_us) return MARGIN_US;
    uint64_t left_us = expires_us > now_us ? expires_us - now_us : 0;
    return KL_MAX(left_us - KL_MIN(left_us / 2, MARGIN_US), SECOND_US);
}

/* A source that has once given credentials is expected back, so its failures count as passing ones. */
static void fetch(void) {
    kl_aws_credentials fresh;
    kl_error *err = &cache.failure;
    bool had_keys = *cache.credentials.key_id;
    err->code = kl_aws_credentials_fetch(&fresh, err);
    if (had_keys && !err->code && !*fresh.key_id)
        kl_error_set(err, KL_EUNAVAILABLE, 0, "there are no new credentials from %s",
                     cache.credentials.source);
    if (had_keys && err->code) err->code = KL_EUNAVAILABLE;
    if (!err->code) cache.credentials = fresh;
    uint64_t now_us = cache.fetched_us = kl_wall_us(), expires_us = cache.credentials.expires_wall_us;
    uint64_t keep_us = err->code && !expires_us ? SECOND_US : time_to_keep_us(expires_us, now_us);
    cache.due_us = now_us + keep_us;
}

kl_code kl_aws_credentials_get(kl_aws_credentials *out, kl_error *err) {
    lock();
    if (kl_wall_us() >= cache.due_us) fetch();
    *out = cache.credentials;
    bool still_hold = *out->key_id && (!out->expires_wall_us || kl_wall_us() < out->expires_wall_us);
    kl_code rc = cache.failure.code && !still_hold ? (*err = cache.failure).code : KL_OK;
    pthread_mutex_unlock(&cache.mutex);
    return rc;
}

static bool is_cached(const kl_aws_credentials *given) {
    const kl_aws_credentials *own = &cache.credentials;
    return !strcmp(given->key_id, own->key_id) && !strcmp(given->secret, own->secret) &&
           !strcmp(given->token, own->token);
}

bool kl_aws_credentials_replace(const kl_aws_credentials *refused) {
    lock();
    if (is_cached(refused) && (!cache.failure.code || kl_wall_us() - cache.fetched_us >= SECOND_US)) fetch();
    bool may_change = !is_cached(refused) || cache.failure.code;
    pthread_mutex_unlock(&cache.mutex);
    return may_change;
}
