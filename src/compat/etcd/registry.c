#include "compat/etcd/registry.h"

#include <stdio.h>
#include <stdlib.h>

#define COUNT_KEY "ps_desired"

typedef struct {
    char text[16];
} key;

static key key_of(uint32_t index) {
    key name;
    snprintf(name.text, sizeof name.text, "ps/%u", index);
    return name;
}

static kl_code read_count(kl_store *store, uint32_t *count, kl_error *err) {
    kl_buf text = {0};
    kl_revision revision;
    kl_code rc = kl_store_get(store, COUNT_KEY, &text, &revision, err);
    if (!rc && !revision) rc = kl_fail(err, KL_EAGAIN, 0, "no pserver has written /" COUNT_KEY " to etcd");
    if (!rc) {
        char *end;
        long number = strtol((char *)text.data, &end, 10);
        *count = (uint32_t)number;
        if (*end || number < 1 || number > KL_MAX_REGISTERED)
            rc = kl_fail(err, KL_EINVAL, 0, "/" COUNT_KEY " in etcd is '%.40s': it must be from 1 to %d",
                         (char *)text.data, KL_MAX_REGISTERED);
    }
    kl_buf_free(&text);
    return rc;
}

kl_code kl_registry_count(kl_store *store, uint32_t proposed, uint32_t *count, kl_error *err) {
    kl_code rc = read_count(store, count, err);
    if (rc != KL_EAGAIN || !proposed) return rc;
    char text[16];
    snprintf(text, sizeof text, "%u", proposed);
    rc = kl_store_swap(store, COUNT_KEY, text, 0, &(kl_revision){0}, err);
    return rc && rc != KL_ECONFLICT ? rc : read_count(store, count, err);
}

kl_code kl_registry_read(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES],
                         kl_revision *revision, kl_error *err) {
    kl_buf text = {0};
    kl_code rc = kl_store_get(store, key_of(index).text, &text, revision, err);
    if (!rc && *revision) snprintf(address, KL_ADDRESS_BYTES, "%s", (char *)text.data);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_registry_address(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES], kl_error *err) {
    kl_revision revision;
    if (kl_registry_read(store, index, address, &revision, err)) return err->code;
    return revision ? KL_OK : kl_fail(err, KL_EAGAIN, 0, "no pserver holds /%s in etcd", key_of(index).text);
}

kl_code kl_registry_lock(kl_lease_lock *lock, uint32_t index, const char *address, kl_revision revision,
                         kl_error *err) {
    return kl_lease_lock_try(lock, key_of(index).text, address, revision, err);
}
