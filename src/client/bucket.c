#include "kilter/bucket.h"

#include <stdlib.h>
#include <string.h>

#include "storage/claims.h"

enum { RENEW_MS = 3000 };

struct kl_bucket_lock {
    kl_storage storage;
    kl_claim_view view;
    kl_claim *claim;
};

static kl_code hand_over(kl_buf *from, kl_code code, void **bytes, size_t *size, kl_error *err) {
    if (!code && from->failed) code = kl_fail_memory(err);
    if (code) kl_buf_free(from);
    *bytes = from->data;
    *size = from->size;
    return code;
}

kl_code kl_bucket_read(const char *url, void **bytes, size_t *size, kl_error *err) {
    kl_storage storage;
    kl_path key;
    kl_buf content = {0};
    kl_code rc = kl_storage_open_object(&storage, url, &key, err);
    if (!rc) rc = kl_storage_get(&storage, key.text, SIZE_MAX, &content, err);
    return hand_over(&content, rc, bytes, size, err);
}

kl_code kl_bucket_list(const char *url, void **bytes, size_t *size, kl_error *err) {
    kl_storage storage;
    kl_strings names = {0};
    kl_buf joined = {0};
    kl_code rc = kl_storage_open(&storage, url, err);
    if (!rc) rc = kl_storage_list(&storage, "", &names, err);
    for (size_t i = 0; i < names.count; i++) kl_write_bytes(&joined, names.at[i], strlen(names.at[i]) + 1);
    kl_strings_free(&names);
    return hand_over(&joined, rc, bytes, size, err);
}

void kl_bucket_free(void *bytes) { free(bytes); }

kl_code kl_bucket_write(const char *url, const void *bytes, size_t size, kl_error *err) {
    kl_storage storage;
    kl_path key;
    if (kl_storage_open_object(&storage, url, &key, err)) return err->code;
    return kl_storage_put(&storage, key.text, bytes, size, KL_PUT_DURABLE, err);
}

kl_code kl_bucket_lock_open(const char *url, kl_bucket_lock **out, kl_error *err) {
    kl_bucket_lock *lock = *out = calloc(1, sizeof *lock);
    if (!lock) return kl_fail_memory(err);
    lock->view.storage = &lock->storage;
    if (!kl_storage_open_object(&lock->storage, url, &lock->view.series, err)) return KL_OK;
    free(lock);
    *out = NULL;
    return kl_error_code(err);
}

kl_code kl_bucket_lock_try(kl_bucket_lock *lock, kl_error *err) {
    if (lock->claim) return KL_OK;
    if (kl_claim_view_refresh(&lock->view, err)) return err->code;
    kl_code rc = kl_claim_view_is_free(&lock->view)
                     ? kl_claim_take(&lock->view, NULL, RENEW_MS, &lock->claim, err)
                     : KL_ECONFLICT;
    return rc == KL_ECONFLICT ? kl_fail(err, KL_EAGAIN, 0, "another process has the lock") : rc;
}

void kl_bucket_lock_close(kl_bucket_lock *lock) {
    if (!lock) return;
    kl_claim_release(lock->claim);
    kl_claim_view_free(&lock->view);
    free(lock);
}
