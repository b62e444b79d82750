/* etcd.c: the store on etcd v3. A job's keys lie under /kilter/NAME/, and a key's revision is its
 * mod_revision. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/util.h"
#include "store/backend.h"
#include "store/etcd_gateway.h"

enum {
    /* A stream from a frozen or isolated member is silent, so a watch also reads this often. */
    RECHECK_MS = 2000,
    REOPEN_MS = 100, /* A stream that has ended is opened again after this long. */
};

typedef struct {
    kl_gateway *gateway;
    char *name; /* If this is NULL, the keys lie at etcd's root. */
} etcd;

kl_gateway *kl_etcd_gateway(const kl_store *store) { return ((const etcd *)store->state)->gateway; }

static json_t *encode_key(const kl_store *store, const char *key) {
    const etcd *self = store->state;
    kl_buf full = {0};
    if (self->name) kl_buf_printf(&full, "/kilter/%s", self->name);
    kl_buf_printf(&full, "/%s", key);
    json_t *json = full.failed ? NULL : kl_gateway_bytes(full.data, full.size);
    kl_buf_free(&full);
    return json;
}

/* `value` may be NULL. */
static kl_code etcd_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision,
                        kl_error *err) {
    json_t *request = json_pack("{so sb}", "key", encode_key(store, key), "keys_only", !value), *reply;
    if (kl_gateway_call(kl_etcd_gateway(store), "kv/range", request, &reply, err)) return kl_error_code(err);
    const json_t *entry = json_array_get(json_object_get(reply, "kvs"), 0);
    *revision = kl_gateway_read_number(entry, "mod_revision");
    bool read = !value || kl_gateway_read_bytes(entry, "value", value);
    json_decref(reply);
    return read ? KL_OK : kl_fail(err, KL_ECORRUPT, 0, "the value of '%s' from etcd cannot be decoded", key);
}

static json_t *is_at(const kl_store *store, const char *key, kl_revision revision) {
    return json_pack("{so ss ss so}", "key", encode_key(store, key), "target", "MOD", "result", "EQUAL",
                     "mod_revision", kl_gateway_number(revision));
}

static kl_code etcd_swap(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                         uint64_t lease, kl_revision *revision, kl_error *err) {
    json_t *unchanged =
        guard ? json_pack("[oo]", is_at(store, key, *revision), is_at(store, guard->key, guard->revision))
              : json_pack("[o]", is_at(store, key, *revision));
    json_t *put = json_pack("{so so so}", "key", encode_key(store, key), "value",
                            kl_gateway_bytes(value, strlen(value)), "lease", kl_gateway_number(lease));
    json_t *request = json_pack("{so s[{so}]}", "compare", unchanged, "success", "request_put", put), *reply;
    if (kl_gateway_call(kl_etcd_gateway(store), "kv/txn", request, &reply, err)) return kl_error_code(err);
    bool written = json_is_true(json_object_get(reply, "succeeded"));
    if (written) *revision = kl_gateway_read_number(json_object_get(reply, "header"), "revision");
    json_decref(reply);
    if (written) return KL_OK;
    /* The first attempt may have made the change that the repeat now sees. */
    if (kl_gateway_repeated(kl_etcd_gateway(store)))
        return kl_fail(err, KL_EUNAVAILABLE, 0, "a member of etcd failed while '%s' was written", key);
    if (guard) return kl_fail(err, KL_ECONFLICT, 0, "'%s' or '%s' has changed in the store", key, guard->key);
    return kl_fail(err, KL_ECONFLICT, 0, "'%s' has changed in the store", key);
}

/* Blocks until the key should be read again. That includes a stream's first message, which only promises that
 * later writes will be reported. Reading again at that point means that no stream needs etcd's history, which
 * may have been compacted. */
static kl_code await_event(kl_store *store, const char *key, uint64_t until_ms, kl_error *err) {
    json_t *request = json_pack("{s{so}}", "create_request", "key", encode_key(store, key)), *message;
    kl_code rc = kl_gateway_listen(kl_etcd_gateway(store), "watch", request, until_ms, &message, err);
    bool ended = rc ? rc != KL_EAGAIN : json_is_true(json_object_get(message, "canceled"));
    json_decref(message);
    if (!ended) return KL_OK;
    kl_gateway_hang_up(kl_etcd_gateway(store)); /* etcd leaves a cancelled watch's connection open. */
    return kl_store_wait(store, -1, REOPEN_MS, err);
}

static kl_code etcd_watch(kl_store *store, const char *key, kl_revision revision, uint64_t deadline_ms,
                          kl_error *err) {
    for (;;) {
        kl_revision current;
        if (etcd_get(store, key, NULL, &current, err)) return err->code;
        if (current != revision) return KL_OK;
        uint64_t now_ms = kl_now_ms();
        if (now_ms >= deadline_ms) return kl_fail(err, KL_EAGAIN, 0, "'%s' has not changed", key);
        if (await_event(store, key, KL_MIN(deadline_ms, now_ms + RECHECK_MS), err)) return err->code;
    }
}

/* Sends one number, and gives the number in the reply's field `wanted`. */
static kl_code call_lease(kl_store *store, const char *path, const char *field, uint64_t number,
                          const char *wanted, uint64_t *out, kl_error *err) {
    json_t *request = json_pack("{so}", field, kl_gateway_number(number)), *reply;
    if (kl_gateway_call(kl_etcd_gateway(store), path, request, &reply, err)) return kl_error_code(err);
    *out = kl_gateway_read_number(reply, wanted);
    json_decref(reply);
    return KL_OK;
}

static kl_code etcd_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease, kl_error *err) {
    if (call_lease(store, "lease/grant", "TTL", ((uint64_t)ttl_ms + 999) / 1000, "ID", lease, err))
        return err->code;
    return *lease ? KL_OK : kl_fail(err, KL_EUNAVAILABLE, 0, "etcd granted no lease");
}

static kl_code etcd_renew(kl_store *store, uint64_t lease, kl_error *err) {
    uint64_t ttl_s;
    if (call_lease(store, "lease/keepalive", "ID", lease, "TTL", &ttl_s, err)) return err->code;
    return (int64_t)ttl_s > 0 ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "the lease has ended");
}

static kl_code etcd_revoke(kl_store *store, uint64_t lease, kl_error *err) {
    return kl_gateway_send(kl_etcd_gateway(store), "lease/revoke",
                           json_pack("{so}", "ID", kl_gateway_number(lease)), err);
}

static void etcd_close(kl_store *store) {
    etcd *self = store->state;
    kl_gateway_close(self->gateway);
    free(self->name);
    free(self);
}

kl_code kl_etcd_attach_any(kl_store *store, const char *location, bool secure, const char *name,
                           kl_error *err) {
    static const kl_backend backend = {etcd_get,   etcd_swap,   etcd_watch, etcd_grant,
                                       etcd_renew, etcd_revoke, etcd_close};
    etcd *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    store->backend = &backend;
    store->state = self;
    size_t length = strcspn(location, "/");
    if (kl_gateway_open(location, length, secure, store->interrupt_fd, &self->gateway, err)) return err->code;
    if (location[length] && location[length + 1]) {
        name = location + length + 1;
        if (strchr(name, '/')) return kl_fail(err, KL_EINVAL, 0, "the job's name must not hold a '/'");
    }
    if (!name || !*name) return KL_OK;
    self->name = strdup(name);
    return self->name ? KL_OK : kl_fail_memory(err);
}

static kl_code attach_job(kl_store *store, const char *location, bool secure, const char *name,
                          kl_error *err) {
    if (kl_etcd_attach_any(store, location, secure, name, err)) return err->code;
    const etcd *self = store->state;
    return self->name ? KL_OK : kl_fail(err, KL_EINVAL, 0, "the job has no name: add /NAME");
}

kl_code kl_etcd_attach(kl_store *store, const char *location, const char *name, kl_error *err) {
    return attach_job(store, location, false, name, err);
}

kl_code kl_etcds_attach(kl_store *store, const char *location, const char *name, kl_error *err) {
    return attach_job(store, location, true, name, err);
}
