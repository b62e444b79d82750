#include "compat/etcd/registry.h"

#include <stdio.h>
#include <stdlib.h>

#define COUNT_KEY "ps_desired"

static kl_path key_of(uint32_t index) { return kl_path_of("ps/%u", index); }

static kl_code read_count(kl_store *store, uint32_t *count, kl_error *err) {
    kl_path value;
    kl_revision revision;
    if (kl_store_get_text(store, COUNT_KEY, &value, &revision, err)) return err->code;
    if (!revision) return kl_fail(err, KL_EAGAIN, 0, "no pserver has written /" COUNT_KEY " to etcd");
    char *end;
    long number = strtol(value.text, &end, 10);
    *count = (uint32_t)number;
    if (!*end && number >= 1 && number <= KL_MAX_REGISTERED) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "/" COUNT_KEY " in etcd is '%.40s': it must be from 1 to %d",
                   value.text, KL_MAX_REGISTERED);
}

kl_code kl_registry_count(kl_store *store, uint32_t proposed, uint32_t *count, kl_error *err) {
    kl_code rc = read_count(store, count, err);
    if (rc != KL_EAGAIN || !proposed) return rc;
    rc = kl_store_swap(store, NULL, COUNT_KEY, kl_path_of("%u", proposed).text, 0, &(kl_revision){0}, err);
    return rc && rc != KL_ECONFLICT ? rc : read_count(store, count, err);
}

kl_code kl_registry_read(kl_store *store, uint32_t index, char address[KL_ADDRESS_BYTES],
                         kl_revision *revision, kl_error *err) {
    kl_path value;
    kl_code rc = kl_store_get_text(store, key_of(index).text, &value, revision, err);
    if (!rc && *revision) snprintf(address, KL_ADDRESS_BYTES, "%s", value.text);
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
