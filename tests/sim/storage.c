#include "sim/storage.h"

#include "base/codec.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    kl_upload upload;
    char key[128];
    kl_buf bytes;
} sim_upload;

void *sim_allocate(size_t size_bytes) {
    void *memory = calloc(1, size_bytes);
    if (!memory) abort();
    return memory;
}

sim_object *sim_storage_find(const sim_storage *store, const char *key) {
    for (size_t i = 0; i < store->objects.count; i++)
        if (!strcmp(store->objects.at[i]->key, key)) return store->objects.at[i];
    return NULL;
}

static void drop(sim_storage *store, sim_object *object) {
    size_t i = 0;
    while (store->objects.at[i] != object) i++;
    kl_list_remove(&store->objects, i);
    kl_buf_free(&object->bytes);
    free(object->key);
    free(object);
}

static kl_code refuse(kl_storage *storage, int cause, const char *key, kl_error *err) {
    kl_code code = cause == ENOENT ? KL_ENOTFOUND : cause == ETIMEDOUT ? KL_EUNAVAILABLE : KL_EIO;
    return kl_fail(err, code, cause, "%s", kl_storage_name(storage, key).text);
}

static bool is_lost(sim_storage *store) {
    return store->loss_odds && !kl_rng_below(&store->rng, store->loss_odds);
}

static bool has_died(sim_storage *store) {
    if (store->writes_left > 0) return !store->writes_left--;
    return !store->writes_left;
}

static kl_code reply_to_change(sim_storage *store, const char *key, kl_error *err) {
    if (!is_lost(store)) return KL_OK;
    store->lost_replies++;
    return refuse(&store->storage, ETIMEDOUT, key, err);
}

static kl_code on_get(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes, kl_buf *out,
                      uint64_t *size_bytes, kl_error *err) {
    if (is_lost((sim_storage *)storage)) return refuse(storage, ETIMEDOUT, key, err);
    const sim_object *object = sim_storage_find((sim_storage *)storage, key);
    if (!object) return refuse(storage, ENOENT, key, err);
    *size_bytes = object->bytes.size;
    if (offset < *size_bytes && most_bytes)
        kl_write_bytes(out, object->bytes.data + offset, KL_MIN(*size_bytes - offset, most_bytes));
    return KL_OK;
}

static kl_code on_list(kl_storage *storage, const char *prefix, kl_strings *names, kl_error *err) {
    sim_storage *store = (sim_storage *)storage;
    if (is_lost(store)) return refuse(storage, ETIMEDOUT, prefix, err);
    size_t length = strlen(prefix);
    for (size_t i = 0; i < store->objects.count; i++) {
        const char *key = store->objects.at[i]->key;
        if (length && (strncmp(key, prefix, length) != 0 || key[length] != '/')) continue;
        key += length + (length > 0);
        kl_path name = kl_path_of("%.*s", (int)strcspn(key, "/"), key);
        bool is_listed = false;
        for (size_t n = 0; n < names->count; n++) is_listed |= !strcmp(names->at[n], name.text);
        if (!is_listed && !kl_strings_add(names, name.text)) abort();
    }
    kl_strings_sort(names);
    return KL_OK;
}

static kl_code on_remove(kl_storage *storage, const char *key, kl_error *err) {
    sim_storage *store = (sim_storage *)storage;
    if (has_died(store)) return refuse(storage, EIO, key, err);
    sim_object *object = sim_storage_find(store, key);
    if (object) drop(store, object);
    return reply_to_change(store, key, err);
}

static kl_code on_begin_put(kl_storage *storage, const char *key, kl_upload **out, kl_error *err) {
    if (has_died((sim_storage *)storage)) return refuse(storage, EIO, key, err);
    sim_upload *put = sim_allocate(sizeof *put);
    put->upload.storage = storage;
    if (snprintf(put->key, sizeof put->key, "%s", key) >= (int)sizeof put->key) abort();
    *out = &put->upload;
    return KL_OK;
}

static kl_code on_write(kl_upload *upload, const void *bytes, size_t n, kl_error *err) {
    sim_upload *put = (sim_upload *)upload;
    sim_storage *store = (sim_storage *)upload->storage;
    if (store->checkpoints_full && !strncmp(put->key, "checkpoints/", strlen("checkpoints/")))
        return refuse(upload->storage, ENOSPC, put->key, err);
    if (has_died(store)) return refuse(upload->storage, EIO, put->key, err);
    kl_write_bytes(&put->bytes, bytes, n);
    return KL_OK;
}

static kl_code on_commit(kl_upload *upload, kl_put_mode mode, kl_error *err) {
    sim_upload *put = (sim_upload *)upload;
    sim_storage *store = (sim_storage *)upload->storage;
    if (has_died(store)) return refuse(upload->storage, EIO, put->key, err);
    if (is_lost(store)) return refuse(upload->storage, ETIMEDOUT, put->key, err);
    sim_object *object = sim_storage_find(store, put->key);
    if (object && mode == KL_PUT_IF_ABSENT) return kl_fail(err, KL_ECONFLICT, 0, "%s exists", put->key);
    if (!object) {
        object = sim_allocate(sizeof *object);
        object->key = strdup(put->key);
        sim_push(&store->objects, object);
    }
    if (!object->key || !kl_buf_assign(&object->bytes, kl_span_of(&put->bytes))) abort();
    object->is_durable = mode != KL_PUT_REPORT;
    return reply_to_change(store, put->key, err);
}

static void on_end_put(kl_upload *upload) {
    kl_buf_free(&((sim_upload *)upload)->bytes);
    free(upload);
}

void sim_storage_init(sim_storage *store, const char *url) {
    static const kl_storage_backend backend = {.get = on_get,
                                               .list = on_list,
                                               .remove = on_remove,
                                               .begin_put = on_begin_put,
                                               .write = on_write,
                                               .commit = on_commit,
                                               .end_put = on_end_put};
    *store = (sim_storage){.storage = {.backend = &backend, .url = kl_path_of("%s", url)}, .writes_left = -1};
}

void sim_storage_free(sim_storage *store) {
    while (store->objects.count) drop(store, store->objects.at[0]);
    free(store->objects.at);
}

void sim_storage_lose_power(sim_storage *store) {
    for (size_t i = store->objects.count; i--;)
        if (!store->objects.at[i]->is_durable) drop(store, store->objects.at[i]);
}
