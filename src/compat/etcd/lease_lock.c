#include "compat/etcd/lease_lock.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/util.h"
#include "store/lease_renewer.h"

enum { RETRY_MS = 100, LONGEST_WATCH_MS = 1500, TEXT_BYTES = 512 };

struct kl_lease_lock {
    kl_store *store;
    uint32_t ttl_ms;
    char id[17], key[TEXT_BYTES], holder_key[TEXT_BYTES], value[TEXT_BYTES], witness[TEXT_BYTES];
    kl_revision revision;
    _Atomic kl_revision holder_revision;
    _Atomic uint64_t held_until_ms;
    _Atomic uint32_t times_taken;
    atomic_bool has_witness;
    char outage_note[2 * TEXT_BYTES];
    kl_renewer renewer;
};

void kl_lease_lock_close(kl_lease_lock *lock) {
    if (!lock) return;
    kl_renewer_close(&lock->renewer);
    kl_error ignored; /* If this fails, the lease runs out by itself. */
    if (lock->renewer.lease) kl_store_revoke(lock->store, lock->renewer.lease, &ignored);
    kl_store_close(lock->store);
    free(lock);
}

bool kl_lease_lock_is_held(const kl_lease_lock *lock) { return kl_now_ms() < lock->held_until_ms; }
bool kl_lease_lock_is_lost(const kl_lease_lock *lock) { return lock->renewer.lost; }
kl_guard kl_lease_lock_guard(const kl_lease_lock *lock) {
    return (kl_guard){lock->holder_key, lock->holder_revision};
}

uint32_t kl_lease_lock_times_taken(const kl_lease_lock *lock) { return lock->times_taken; }

void kl_lease_lock_set_witness(kl_lease_lock *lock, const char *witness) {
    snprintf(lock->witness, sizeof lock->witness, "%s", witness);
    lock->has_witness = true;
}

/* Writes the key and its holder key, if they are still at these revisions. The TTL is counted from before the
 * grant was requested, so this process never thinks that it holds the lock for longer than etcd does. */
static kl_code take(kl_lease_lock *lock, kl_store *store, kl_revision revision, kl_revision holder,
                    kl_error *err) {
    uint64_t start_ms = kl_now_ms();
    if (kl_store_grant(store, lock->ttl_ms, &lock->renewer.lease, err) ||
        kl_store_swap(store, &(kl_guard){lock->holder_key, holder}, lock->key, lock->value,
                      lock->renewer.lease, &revision, err) ||
        kl_store_swap(store, &(kl_guard){lock->key, revision}, lock->holder_key, lock->id, 0, &holder, err))
        return err->code;
    lock->revision = revision;
    lock->holder_revision = holder;
    lock->held_until_ms = start_ms + lock->ttl_ms;
    lock->times_taken++;
    return KL_OK;
}

/* The key has vanished or changed. This takes it again, unless a rival has it or has had it in between. If
 * neither key exists, the store was wiped. */
static kl_code take_again(kl_lease_lock *lock, kl_error *err) {
    kl_revision revision, holder;
    kl_path value, holder_id;
    lock->held_until_ms = lock->revision = 0;
    if (kl_store_get_text(lock->renewer.store, lock->key, &value, &revision, err) ||
        kl_store_get_text(lock->renewer.store, lock->holder_key, &holder_id, &holder, err))
        return err->code;
    bool has_rival = (revision && strcmp(value.text, lock->value) != 0) ||
                     (holder && strcmp(holder_id.text, lock->id) != 0);
    if (has_rival && lock->has_witness) {
        kl_code rc = kl_store_watch(lock->renewer.store, lock->witness, 0, 0, err);
        if (rc && rc != KL_EAGAIN) return rc;
        has_rival = !rc; /* KL_EAGAIN means that the key is absent. */
    }
    lock->renewer.lost = has_rival;
    return lock->renewer.lost ? KL_OK : take(lock, lock->renewer.store, revision, holder, err);
}

/* Between renewals the thread watches the key, so that it notices a rival at once. */
static kl_code check_keys(void *context, uint64_t renewed_ms, kl_error *err) {
    kl_lease_lock *lock = context;
    if (!lock->revision || !renewed_ms) return take_again(lock, err);
    kl_code rc = kl_store_watch(lock->renewer.store, lock->key, lock->revision, 0, err);
    if (rc == KL_EAGAIN) {
        lock->held_until_ms = renewed_ms + lock->ttl_ms;
        /* A wiped store may give a rival's key the same revision, so the watch is short. */
        rc = kl_store_watch(lock->renewer.store, lock->key, lock->revision,
                            KL_MIN(lock->ttl_ms / 4, LONGEST_WATCH_MS), err);
    }
    return !rc ? take_again(lock, err) : rc == KL_EAGAIN ? KL_OK : rc;
}

kl_code kl_lease_lock_open(const char *endpoints, uint32_t ttl_ms, const kl_log *log, kl_lease_lock **out,
                           kl_error *err) {
    kl_lease_lock *lock = calloc(1, sizeof *lock);
    *out = NULL;
    if (!lock) return kl_fail_memory(err);
    lock->renewer = (kl_renewer){.retry_ms = RETRY_MS,
                                 .log = *log,
                                 .outage_note = lock->outage_note,
                                 .check_keys = check_keys,
                                 .context = lock};
    lock->ttl_ms = ttl_ms;
    snprintf(lock->id, sizeof lock->id, "%016" PRIx64, kl_random_id());
    if (kl_store_open_endpoints(endpoints, &lock->store, err) ||
        kl_store_open_endpoints(endpoints, &lock->renewer.store, err)) {
        kl_lease_lock_close(lock);
        return kl_error_code(err);
    }
    *out = lock;
    return KL_OK;
}

kl_code kl_lease_lock_try(kl_lease_lock *lock, const char *key, const char *value, kl_revision revision,
                          kl_error *err) {
    snprintf(lock->key, sizeof lock->key, "%s", key);
    snprintf(lock->holder_key, sizeof lock->holder_key, "holder/%s", key);
    snprintf(lock->value, sizeof lock->value, "%s", value);
    snprintf(lock->outage_note, sizeof lock->outage_note, "cannot renew /%s, still trying", key);
    kl_revision holder;
    if (kl_store_get_text(lock->store, lock->holder_key, &(kl_path){0}, &holder, err) ||
        take(lock, lock->store, revision, holder, err))
        return err->code == KL_ENOTFOUND ? kl_fail(err, KL_ECONFLICT, 0, "the lease ended at once")
                                         : err->code;
    return kl_renewer_start(&lock->renewer, err);
}
