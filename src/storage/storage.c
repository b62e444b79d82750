#include "storage/storage.h"

#include <assert.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/json.h"

enum { MOST_TRIES = 8, REMOVALS_MS = 1000, MOST_JSON_BYTES = 256 << 20 };

static bool should_retry(const kl_storage *storage, kl_code code, int *tries) {
    return !kl_storage_is_remote(storage) && code == KL_EUNAVAILABLE && ++*tries < MOST_TRIES;
}

static kl_code check_owner(kl_storage *storage, kl_error *err) {
    return storage->check_owner ? storage->check_owner(storage, err) : KL_OK;
}

kl_storage kl_storage_impatient(const kl_storage *storage, const atomic_bool *cancel) {
    kl_storage copy = *storage;
    copy.is_impatient = true;
    copy.cancel = cancel;
    return copy;
}

kl_path kl_storage_name(const kl_storage *storage, const char *key) {
    return kl_path_of("%s/%s", storage->url.text, key);
}

kl_code kl_storage_get_range(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                             kl_buf *out, uint64_t *size_bytes, kl_error *err) {
    for (int tries = 0;;) {
        kl_code rc = storage->backend->get(storage, key, offset, most_bytes, out, size_bytes, err);
        if (!should_retry(storage, rc, &tries)) return rc;
    }
}

kl_code kl_storage_get_versioned(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                                 kl_buf *out, uint64_t *size_bytes, uint64_t *version, kl_error *err) {
    *version = 0;
    if (!kl_storage_is_remote(storage))
        return kl_storage_get_range(storage, key, offset, most_bytes, out, size_bytes, err);
    return storage->backend->get_versioned(storage, key, offset, most_bytes, out, size_bytes, version, err);
}

kl_code kl_storage_stat(kl_storage *storage, const char *key, uint64_t *size_bytes, kl_error *err) {
    return kl_storage_get_range(storage, key, 0, 0, &(kl_buf){0}, size_bytes, err);
}

kl_code kl_storage_get(kl_storage *storage, const char *key, size_t limit_bytes, kl_buf *out, kl_error *err) {
    uint64_t size_bytes;
    kl_code rc = kl_storage_get_range(storage, key, 0, limit_bytes, out, &size_bytes, err);
    if (rc || size_bytes <= limit_bytes) return rc;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is larger than the limit of %zu bytes",
                   kl_storage_name(storage, key).text, limit_bytes);
}

kl_code kl_storage_get_json(kl_storage *storage, const char *key, json_t **out, kl_error *err) {
    kl_buf text = {0};
    *out = NULL;
    kl_code rc = kl_storage_get(storage, key, MOST_JSON_BYTES, &text, err);
    if (!rc) rc = kl_json_parse_object(&text, kl_storage_name(storage, key).text, out, err);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_storage_list(kl_storage *storage, const char *prefix, kl_strings *names, kl_error *err) {
    for (int tries = 0;;) {
        kl_code rc = storage->backend->list(storage, prefix, names, err);
        if (!should_retry(storage, rc, &tries)) return rc;
    }
}

kl_code kl_storage_walk(kl_storage *storage, const char *start, kl_objects *out, kl_error *err) {
    assert(kl_storage_is_remote(storage));
    return storage->backend->walk(storage, start, out, err);
}

void kl_objects_free(kl_objects *objects) {
    for (size_t i = 0; i < objects->count; i++) free(objects->at[i].key);
    free(objects->at);
    *objects = (kl_objects){0};
}

/* Removals come in runs, and in remote storage one check serves a run for a moment. No job that took the
 * folder after that check can have written yet what this one removes. */
static kl_code check_owner_to_remove(kl_storage *storage, kl_error *err) {
    if (!kl_storage_is_remote(storage)) return check_owner(storage, err);
    static _Thread_local uint64_t checked_owner, checked_ms;
    uint64_t now_ms = kl_now_ms();
    if (storage->owner == checked_owner && now_ms - checked_ms < REMOVALS_MS) return KL_OK;
    if (check_owner(storage, err)) return kl_error_code(err);
    checked_owner = storage->owner;
    checked_ms = now_ms;
    return KL_OK;
}

kl_code kl_storage_remove(kl_storage *storage, const char *key, kl_error *err) {
    for (int tries = 0; !check_owner_to_remove(storage, err);) {
        kl_code rc = storage->backend->remove(storage, key, err);
        if (!should_retry(storage, rc, &tries)) return rc;
    }
    return kl_error_code(err);
}

kl_code kl_storage_begin_put(kl_storage *storage, const char *key, kl_upload **out, kl_error *err) {
    *out = NULL;
    /* Remote storage is not changed before the commit, so it is spared this request. */
    if (!kl_storage_is_remote(storage) && check_owner(storage, err)) return kl_error_code(err);
    return storage->backend->begin_put(storage, key, out, err);
}

kl_code kl_upload_write(kl_upload *upload, const void *bytes, size_t n, kl_error *err) {
    return upload->storage->backend->write(upload, bytes, n, err);
}

/* The owner is checked again after the upload has begun. If the storage is wiped and taken by another owner
 * at any moment, either the check fails or the upload's bytes have gone with the rest. */
kl_code kl_upload_commit(kl_upload *upload, kl_put_mode mode, kl_error *err) {
    for (int tries = 0; !check_owner(upload->storage, err);) {
        kl_code rc = upload->storage->backend->commit(upload, mode, err);
        if (!should_retry(upload->storage, rc, &tries)) return rc;
    }
    return kl_error_code(err);
}

void kl_upload_end(kl_upload *upload) {
    if (upload) upload->storage->backend->end_put(upload);
}

kl_code kl_storage_abort_uploads(kl_storage *storage, kl_error *err) {
    if (!storage->backend->abort_uploads) return KL_OK;
    return check_owner(storage, err) ? kl_error_code(err) : storage->backend->abort_uploads(storage, err);
}

kl_code kl_storage_put(kl_storage *storage, const char *key, const void *bytes, size_t n, kl_put_mode mode,
                       kl_error *err) {
    kl_upload *upload;
    kl_code rc = kl_storage_begin_put(storage, key, &upload, err);
    if (!rc) rc = kl_upload_write(upload, bytes, n, err);
    if (!rc) rc = kl_upload_commit(upload, mode, err);
    kl_upload_end(upload);
    return rc;
}

kl_code kl_storage_put_json(kl_storage *storage, const char *key, const json_t *json, kl_put_mode mode,
                            kl_error *err) {
    kl_buf text = {0};
    kl_json_write_line(&text, json);
    kl_code rc =
        text.failed ? kl_fail_memory(err) : kl_storage_put(storage, key, text.data, text.size, mode, err);
    kl_buf_free(&text);
    return rc;
}
