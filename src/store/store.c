#include "store/store.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "store/backend.h"

static const struct {
    const char *scheme;
    kl_code (*attach)(kl_store *store, const char *location, const char *name, kl_error *err);
} remote_kinds[] = {{"etcd://", kl_etcd_attach},
                    {"etcds://", kl_etcds_attach},
                    {"k8s://", kl_k8s_attach},
                    {"relay://", kl_relay_attach}};

kl_code kl_store_refuse_secrets(const char *url, kl_error *err) {
    if (!strchr(url, '@')) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "the store's URL must not hold a user name or a password: use KILTER_ETCD_USER and "
                   "KILTER_ETCD_PASSWORD_FILE");
}

static kl_code attach_remote(kl_store *store, const char *url, const char *name, kl_error *err) {
    if (kl_store_refuse_secrets(url, err)) return err->code;
    for (size_t i = 0; i < KL_COUNT(remote_kinds); i++) {
        size_t length = strlen(remote_kinds[i].scheme);
        if (strncmp(url, remote_kinds[i].scheme, length) != 0) continue;
        return remote_kinds[i].attach(store, url + length, name, err) ? kl_wrap(err, "'%s'", url) : KL_OK;
    }
    return kl_fail(
        err, KL_EINVAL, 0,
        "'%s' is not a store: write etcd[s]://HOST:PORT[,HOST:PORT...][/NAME] or k8s://[NAMESPACE/]NAME",
        url);
}

static kl_code create(kl_store **out, kl_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return kl_fail_memory(err);
    (*out)->interrupt_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return (*out)->interrupt_fd < 0 ? kl_fail(err, KL_EIO, errno, "open the store") : KL_OK;
}

static kl_code abandon(kl_store **store, const kl_error *err) {
    kl_store_close(*store);
    *store = NULL;
    return kl_error_code(err);
}

kl_code kl_store_open(const char *url, const char *folder, const char *name, kl_store **out, kl_error *err) {
    kl_code rc = create(out, err);
    if (!rc) rc = url ? attach_remote(*out, url, name, err) : kl_sqlite_attach(*out, folder, err);
    return rc ? abandon(out, err) : KL_OK;
}

const char *kl_store_url_name(const char *url) {
    const char *location = url ? strstr(url, "://") : NULL;
    if (!location) return "";
    if (!strncmp(url, "k8s://", 6))
        return strrchr(url, '/') + 1; /* It has no host, so a lone word is the name. */
    const char *slash = strchr(location + 3, '/');
    return slash ? slash + 1 : "";
}

kl_code kl_store_open_etcd(const char *location, bool secure, kl_store **out, kl_error *err) {
    kl_code rc = create(out, err);
    if (!rc) rc = kl_etcd_attach_any(*out, location, secure, NULL, err);
    return rc ? abandon(out, err) : KL_OK;
}

void kl_store_close(kl_store *store) {
    if (!store) return;
    if (store->backend) store->backend->close(store);
    if (store->interrupt_fd >= 0) close(store->interrupt_fd);
    free(store);
}

void kl_store_interrupt(kl_store *store) {
    store->interrupted = true;
    eventfd_write(store->interrupt_fd, 1);
}

static kl_code check_key(const kl_store *store, const char *key, kl_error *err) {
    if (!*key || strlen(key) > KL_STORE_MAX_KEY_BYTES)
        return kl_fail(err, KL_EINVAL, 0, "a key of the store has 1 to %d bytes", KL_STORE_MAX_KEY_BYTES);
    return kl_store_check_open(store, err);
}

static kl_code check_writable(const kl_store *store, kl_error *err) {
    if (store->backend->swap) return kl_store_check_open(store, err);
    return kl_fail(err, KL_EINVAL, 0, "a relay:// store can only be read, so no master can use it");
}

kl_code kl_store_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision, kl_error *err) {
    value->size = 0;
    *revision = 0;
    if (check_key(store, key, err) || store->backend->get(store, key, value, revision, err)) return err->code;
    kl_buf_printf(value, "%s", ""); /* This adds the terminating NUL. */
    return value->failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_store_get_text(kl_store *store, const char *key, kl_path *value, kl_revision *revision,
                          kl_error *err) {
    kl_buf text = {0};
    kl_code rc = kl_store_get(store, key, &text, revision, err);
    *value = kl_path_of("%s", rc ? "" : (char *)text.data);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_store_get_json(kl_store *store, const char *key, json_t **value, kl_revision *revision,
                          kl_error *err) {
    kl_buf text = {0};
    kl_code rc = kl_store_get(store, key, &text, revision, err);
    *value = rc ? NULL : json_loadb((char *)text.data, text.size, 0, NULL);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_store_swap(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                      uint64_t lease, kl_revision *revision, kl_error *err) {
    if (check_key(store, key, err) || (guard && check_key(store, guard->key, err))) return err->code;
    if (strlen(value) > KL_STORE_MAX_VALUE_BYTES)
        return kl_fail(err, KL_EINVAL, 0, "the value of '%s' is over the store's limit of %d bytes", key,
                       KL_STORE_MAX_VALUE_BYTES);
    return check_writable(store, err) ? err->code
                                      : store->backend->swap(store, guard, key, value, lease, revision, err);
}

kl_code kl_store_watch(kl_store *store, const char *key, kl_revision revision, uint32_t timeout_ms,
                       kl_error *err) {
    if (check_key(store, key, err)) return err->code;
    return store->backend->watch(store, key, revision, kl_now_ms() + timeout_ms, err);
}

kl_code kl_store_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease, kl_error *err) {
    *lease = 0;
    return check_writable(store, err) ? err->code
                                      : store->backend->grant(store, KL_MAX(ttl_ms, 1), lease, err);
}

kl_code kl_store_renew(kl_store *store, uint64_t lease, kl_error *err) {
    return check_writable(store, err) ? err->code : store->backend->renew(store, lease, err);
}

kl_code kl_store_revoke(kl_store *store, uint64_t lease, kl_error *err) {
    kl_code rc = check_writable(store, err) ? err->code : store->backend->revoke(store, lease, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}
