#include "store/keyring.h"

#include <stdlib.h>
#include <string.h>

#include "base/thread.h"

#define SECRET_KEY "secret"

enum { WATCH_MS = 2000, RETRY_MS = 200 };

struct kl_keyring {
    kl_loop *loop;
    kl_store *store;
    kl_buf text; /* the last that etcd had, or the one to offer */
    kl_revision revision;
    kl_thread keeper;
};

static kl_code read_access(kl_span text, kl_access *out, kl_error *err) {
    uint8_t id[KL_KEY_BYTES];
    if (kl_access_from_environment(out, err)) return err->code;
    if (!out->has_secret && kl_access_set_secret(out, text, err))
        return kl_wrap(err, "/" SECRET_KEY " in etcd");
    if (!kl_key_derive(text, "kilter job", (kl_span){0}, id)) return kl_fail_memory(err);
    memcpy(&out->job_id, id, sizeof out->job_id);
    return KL_OK;
}

kl_code kl_keyring_look_up(kl_store *store, kl_access *out, kl_error *err) {
    kl_buf text = {0};
    kl_revision revision;
    kl_code rc = kl_store_get(store, SECRET_KEY, &text, &revision, err);
    if (!rc)
        rc = revision ? read_access(kl_span_of(&text), out, err)
                      : kl_fail(err, KL_EAGAIN, 0, "no server has written /" SECRET_KEY " to etcd");
    kl_buf_free(&text);
    return rc;
}

static kl_code prepare(kl_keyring *keyring, const char *endpoints, kl_error *err) {
    kl_access access;
    char drawn[KL_SECRET_TEXT_BYTES];
    if (kl_access_from_environment(&access, err) ||
        kl_store_open_endpoints(endpoints, &keyring->store, err) || kl_secret_draw(drawn, err))
        return err->code;
    kl_buf_printf(&keyring->text, "%s", drawn);
    return keyring->text.failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_keyring_open(const char *endpoints, kl_loop *loop, kl_keyring **out, kl_error *err) {
    kl_keyring *keyring = *out = calloc(1, sizeof *keyring);
    if (!keyring) return kl_fail_memory(err);
    keyring->loop = loop;
    if (!prepare(keyring, endpoints, err)) return KL_OK;
    kl_keyring_close(keyring);
    *out = NULL;
    return kl_error_code(err);
}

void kl_keyring_close(kl_keyring *keyring) {
    if (!keyring) return;
    kl_thread_tell_to_stop(&keyring->keeper);
    if (keyring->store) kl_store_interrupt(keyring->store);
    kl_thread_join(&keyring->keeper);
    kl_store_close(keyring->store);
    kl_buf_free(&keyring->text);
    free(keyring);
}

static kl_code agree(kl_keyring *keyring, kl_error *err) {
    kl_buf stored = {0};
    kl_code rc;
    do {
        rc = kl_store_get(keyring->store, SECRET_KEY, &stored, &keyring->revision, err);
        if (rc) break;
        if (keyring->revision) {
            kl_buf_free(&keyring->text);
            keyring->text = stored;
            stored = (kl_buf){0};
        } else {
            rc = kl_store_swap(keyring->store, SECRET_KEY, (char *)keyring->text.data, 0, &keyring->revision,
                               err);
        }
    } while (rc == KL_ECONFLICT);
    kl_buf_free(&stored);
    kl_access access;
    if (!rc) rc = read_access(kl_span_of(&keyring->text), &access, err);
    if (!rc) kl_loop_set_access(keyring->loop, &access);
    return rc;
}

/* A wiped etcd may give another secret the same revision, so the watch is short. */
static void *keep(void *context) {
    kl_keyring *keyring = context;
    kl_error ignored; /* the server's claim reports an etcd that is down */
    while (kl_thread_rest(&keyring->keeper, RETRY_MS))
        if (!agree(keyring, &ignored))
            kl_store_watch(keyring->store, SECRET_KEY, keyring->revision, WATCH_MS, &ignored);
    return NULL;
}

kl_code kl_keyring_settle(kl_keyring *keyring, kl_error *err) {
    if (keyring->keeper.started) return KL_OK;
    return agree(keyring, err) ? err->code : kl_thread_start(&keyring->keeper, keep, keyring, err);
}
